"""The threat model, and the one PGD that training, evaluation and the adapters share."""

from ams_addon.attacks.pgd import PGD, ascend
from ams_addon.attacks.threat import ThreatModel

__all__ = ["PGD", "ThreatModel", "ascend"]
