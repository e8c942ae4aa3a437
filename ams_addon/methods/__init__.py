"""Objectives, and the parts that modify them. Each method is one file."""

from ams_addon.methods.ams import AMSPart
from ams_addon.methods.averaging import AveragingPart, WeightAverage
from ams_addon.methods.awp import AWPPart, WeightPerturbation
from ams_addon.methods.objectives import MART, PGDAT, TRADES
from ams_addon.methods.s2o import S2OPart, s2o_loss
from ams_addon.methods.smoothing import LabelSmoothing

__all__ = [
    "MART",
    "PGDAT",
    "TRADES",
    "AMSPart",
    "AWPPart",
    "AveragingPart",
    "LabelSmoothing",
    "S2OPart",
    "WeightAverage",
    "WeightPerturbation",
    "s2o_loss",
]
