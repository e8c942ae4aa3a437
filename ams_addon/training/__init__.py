"""The training step, its acceleration, batches, checkpoints and the trainer."""

from ams_addon.training.acceleration import Acceleration
from ams_addon.training.batches import Batch, Batches, LoaderBatches, Pool
from ams_addon.training.mixing import MixedBatches
from ams_addon.training.parts import Objective, Part, Result
from ams_addon.training.schedule import Schedule
from ams_addon.training.step import Step
from ams_addon.training.trainer import Trainer

__all__ = [
    "Acceleration",
    "Batch",
    "Batches",
    "LoaderBatches",
    "MixedBatches",
    "Objective",
    "Part",
    "Pool",
    "Result",
    "Schedule",
    "Step",
    "Trainer",
]
