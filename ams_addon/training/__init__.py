"""The training step and its parts, schedules, resuming, and the trainer."""

from ams_addon.data.batch import Batch
from ams_addon.data.batches import Batches
from ams_addon.data.loader import LoaderBatches
from ams_addon.data.mixing import MixedBatches
from ams_addon.data.pool import Pool
from ams_addon.runtime.acceleration import Acceleration
from ams_addon.training.checks.guards import Stopped
from ams_addon.training.log import LogLine
from ams_addon.training.optimising.muon import Muon
from ams_addon.training.optimising.schedule import Schedule
from ams_addon.training.parts import Objective, Order, Part, Result, StepContext, Traits
from ams_addon.training.step import Step
from ams_addon.training.trainer import Trainer

__all__ = [
    "Acceleration",
    "Batch",
    "Batches",
    "LoaderBatches",
    "LogLine",
    "MixedBatches",
    "Muon",
    "Objective",
    "Order",
    "Part",
    "Pool",
    "Result",
    "Schedule",
    "Step",
    "StepContext",
    "Stopped",
    "Trainer",
    "Traits",
]
