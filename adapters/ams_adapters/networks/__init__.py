"""The networks of the adversarial-robustness literature. Their state keys match RobustBench's checkpoints."""

from ams_adapters.networks.spec import NETWORKS, ModelSpec

__all__ = ["NETWORKS", "ModelSpec"]
