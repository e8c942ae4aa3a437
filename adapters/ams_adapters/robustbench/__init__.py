"""Evaluation on RobustBench's protocol, and the way to its zoo and its leaderboards."""

from ams_adapters.robustbench.evaluation import evaluate, radius_curve, steps_curve
from ams_adapters.robustbench.protocols import evaluate_corruptions, imagenet_test_set
from ams_adapters.robustbench.release import import_robustbench, load_zoo_model
from ams_addon.evaluation.comparison import Comparison, compare
from ams_addon.evaluation.result import Evaluation

__all__ = [
    "Comparison",
    "Evaluation",
    "compare",
    "evaluate",
    "evaluate_corruptions",
    "imagenet_test_set",
    "import_robustbench",
    "load_zoo_model",
    "radius_curve",
    "steps_curve",
]
