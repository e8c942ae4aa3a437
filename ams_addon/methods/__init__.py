"""Objectives, and the parts that modify them. Each method is one file, and importing it enters it in the table."""

from ams_addon.methods.ams import AMSPart
from ams_addon.methods.averaging import AveragingPart, WeightAverage
from ams_addon.methods.awp import AWPPart, WeightPerturbation
from ams_addon.methods.clipping import GradientClipping
from ams_addon.methods.objectives.liet import LIET
from ams_addon.methods.objectives.linear import LinearProbe
from ams_addon.methods.objectives.mart import MART
from ams_addon.methods.objectives.pgd import PGDAT
from ams_addon.methods.objectives.standard import Standard
from ams_addon.methods.objectives.trades import TRADES
from ams_addon.methods.priming import BatchNormPriming
from ams_addon.methods.ramp import RadiusRamp
from ams_addon.methods.s2o import S2OPart, s2o_loss
from ams_addon.methods.supervision import GeneralisedCrossEntropy, LabelSmoothing

__all__ = [
    "LIET",
    "MART",
    "PGDAT",
    "TRADES",
    "AMSPart",
    "AWPPart",
    "AveragingPart",
    "BatchNormPriming",
    "GeneralisedCrossEntropy",
    "GradientClipping",
    "LabelSmoothing",
    "LinearProbe",
    "RadiusRamp",
    "S2OPart",
    "Standard",
    "WeightAverage",
    "WeightPerturbation",
    "s2o_loss",
]
