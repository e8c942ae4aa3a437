"""A first estimate of BatchNorm's statistics, for networks whose running averages move slowly."""

import torch
from torch.optim.swa_utils import update_bn

from ams_addon.training import Batch, Part, Traits


class BatchNormPriming(Part, key="priming"):
    """Starts the running statistics at those of the first batch, as the generated-data recipes do."""

    traits = Traits(needs_labels=False)
    _due = False

    def begin_epoch(self) -> None:
        """Only the first epoch primes."""
        self._due = self.step.epoch == 1

    @torch.no_grad()
    def prepare(self, batch: Batch) -> None:
        """Set the statistics from the run's first batch."""
        if self._due:
            update_bn([batch.x], self.step.model)
            self._due = False
