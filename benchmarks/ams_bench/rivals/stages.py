"""The base of rivals that treat a stage of training as a task."""

from dataclasses import dataclass

from ams_addon.contract.options import Count
from ams_addon.plugin import default_interval
from ams_addon.training import Part


@dataclass(eq=False)
class StagedPart(Part):
    """Splits the run into `stages` stages, as AMS does."""

    stages: Count = 10

    def ends_a_stage(self) -> bool:
        """Whether this epoch ends a stage that another follows."""
        step = self.step
        return step.epoch % default_interval(step.epochs, self.stages) == 0 and step.epoch < step.epochs
