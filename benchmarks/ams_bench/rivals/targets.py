"""Rivals that keep a running average of each training image's predictions: SAT and temporal ensembling."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ams_addon.contract.errors import UserError
from ams_addon.contract.options import Fraction, FractionOfRun, NonNegative
from ams_addon.runtime import ranks
from ams_addon.training import Batch, Order, Part, Result, Traits


@dataclass(eq=False)
class _RunningTargets(Part):
    start: FractionOfRun = 0.45
    momentum: Fraction = 0.9

    traits = Traits(needs_indices=True, passes=1, communicates=True)

    @property
    def active(self) -> bool:
        return self.step.epoch >= self.step.epochs_in(self.start)

    def setup(self) -> None:
        if self.step.batches.samples is None:
            raise UserError(f"{self.key} keeps a target per training image, and these batches have no indices.")
        self._samples = self.step.batches.samples
        self.table: Tensor | None = None

    def signature(self) -> bool:
        return self.active

    def update(self, batch: Batch, probabilities: Tensor, initial: Tensor | float) -> Tensor:
        """Move the batch's rows towards `probabilities`, and return them. Unvisited rows start at `initial`."""
        if self.table is None:
            self.table = probabilities.new_zeros(self._samples, probabilities.shape[1])
        rows = self.table[batch.indices]
        visited = rows.sum(1, keepdim=True) > 0
        rows = torch.where(visited, rows, initial).lerp(probabilities, 1 - self.momentum)
        self.table.index_copy_(0, ranks.concatenate(batch.indices), ranks.concatenate(rows))
        return rows

    def state_dict(self) -> dict[str, Any]:
        return {"table": self.table}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.table = None if state["table"] is None else state["table"].to(self.step.device)


@dataclass(eq=False)
class SelfAdaptiveTraining(_RunningTargets, key="sat"):
    """From the fraction `start` of the run, labels drift towards the model's clean predictions (Huang et al., 2020)."""

    order = Order.REPLACE_TARGETS

    def edit_loss(self, result: Result) -> None:
        """Replace the "ce" term with one on the running targets, weighted by their confidence."""
        if not self.active:
            return
        probabilities = self.step.objective.clean_logits(result).detach().softmax(1)
        one_hot = torch.zeros_like(probabilities).scatter_(1, result.batch.labels[:, None], 1.0)
        targets = self.update(result.batch, probabilities, one_hot)
        confidence = targets.amax(1)
        losses = -(targets * result.outputs[self.step.objective.supervised].log_softmax(1)).sum(1)
        result.terms["ce"] = (confidence * losses).sum() / confidence.sum()


@dataclass(eq=False)
class TemporalEnsembling(_RunningTargets, key="te"):
    """Pulls predictions, in the attack too, towards their running average (Dong et al., 2022).

    The pull grows between the fractions `start` and `full` of the run, up to `weight`.
    """

    weight: NonNegative = 300.0
    full: FractionOfRun = 0.75

    def setup(self) -> None:
        """Keep the weight in a tensor, so that a recorded step follows it."""
        super().setup()
        self._weight = torch.zeros((), device=self.step.device)

    def begin_epoch(self) -> None:
        """Raise the weight along a Gaussian ramp."""
        first = self.step.epochs_in(self.start)
        last = self.step.epochs_in(self.full)
        remaining = max(last - self.step.epoch, 0) / max(last - first, 1)
        self._weight.fill_(self.weight * math.exp(-5 * remaining**2))

    def before_attack(self, batch: Batch) -> None:
        """Update the batch's targets from the clean predictions."""
        if self.active:
            with torch.no_grad(), self.step.engine.for_attack() as model:
                rows = self.update(batch, model(batch.x).softmax(1), 0.0)
            batch.extras["te_targets"] = rows / rows.sum(1, keepdim=True)

    def attack_loss(self, logits: Tensor, batch: Batch) -> Tensor | None:
        """The pull on each sample, [batch]."""
        if "te_targets" not in batch.extras:
            return None
        return self._weight * (logits.softmax(1) - batch["te_targets"]).square().mean(1)

    def edit_loss(self, result: Result) -> None:
        """Add the pull."""
        pull = self.attack_loss(result.outputs[self.step.objective.supervised], result.batch)
        if pull is not None:
            result.terms["te"] = pull.mean()
