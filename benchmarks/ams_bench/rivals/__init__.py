"""The methods that the AMS paper compares itself with. Each is one part, for PGD-AT or TRADES alike."""

from ams_bench.rivals.dgc import GradientCalibration
from ams_bench.rivals.ewc import ElasticWeightConsolidation
from ams_bench.rivals.gcr import GradientCoresetReplay
from ams_bench.rivals.lwf import LearningWithoutForgetting
from ams_bench.rivals.replay import DarkExperienceReplay, ExperienceReplay
from ams_bench.rivals.targets import SelfAdaptiveTraining, TemporalEnsembling

__all__ = [
    "DarkExperienceReplay",
    "ElasticWeightConsolidation",
    "ExperienceReplay",
    "GradientCalibration",
    "GradientCoresetReplay",
    "LearningWithoutForgetting",
    "SelfAdaptiveTraining",
    "TemporalEnsembling",
]
