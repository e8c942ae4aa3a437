"""Rivals that keep a running average of each training image's predictions: SAT and temporal ensembling."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ams_addon.training import Batch, Part, Result, ranks


@dataclass(eq=False)
class _RunningTargets(Part):
    start: float = 0.45
    momentum: float = 0.9

    def setup(self) -> None:
        if (samples := self.step.batches.samples) is None:
            raise ValueError(f"{self.key} keeps a target per training image, which generated data rule out.")
        self._samples = samples
        self.table: Tensor | None = None

    def signature(self) -> bool:
        return self.step.epoch >= self.step.epochs_in(self.start)

    def capturable(self) -> bool:
        return ranks.world_size() == 1

    def update(self, batch: Batch, probabilities: Tensor, initial: Tensor | float) -> Tensor:
        """Move the batch's rows towards `probabilities`, and return them. Unvisited rows start at `initial`."""
        if self.table is None:
            self.table = probabilities.new_zeros(self._samples, probabilities.shape[1])
        rows = self.table[batch.indices]
        rows = torch.where(rows.sum(1, keepdim=True) > 0, rows, initial).lerp(probabilities, 1 - self.momentum)
        self.table.index_copy_(0, ranks.concatenate(batch.indices), ranks.concatenate(rows))
        return rows

    def state_dict(self) -> dict[str, Any]:
        return {"table": self.table}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.table = None if state["table"] is None else state["table"].to(self.step.device)


@dataclass(eq=False)
class SelfAdaptiveTraining(_RunningTargets, key="sat"):
    """From the fraction `start` of the run, labels drift towards the model's clean predictions (Huang et al., 2020)."""

    order = 20

    def edit_loss(self, result: Result) -> None:
        if not self.signature():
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

    weight: float = 300.0
    full: float = 0.75

    def setup(self) -> None:
        super().setup()
        self._weight = torch.zeros((), device=self.step.device)  # a tensor, so that a recorded step follows it

    def begin_epoch(self) -> None:
        first, last = self.step.epochs_in(self.start), self.step.epochs_in(self.full)
        remaining = max(last - self.step.epoch, 0) / max(last - first, 1)
        self._weight.fill_(self.weight * math.exp(-5 * remaining**2))

    def before_attack(self, batch: Batch) -> None:
        if self.signature():
            with torch.no_grad(), self.step.engine.frozen() as model:
                rows = self.update(batch, model(batch.x).softmax(1), 0.0)
            batch.extras["te_targets"] = rows / rows.sum(1, keepdim=True)

    def attack_loss(self, logits: Tensor, batch: Batch) -> Tensor | None:
        if "te_targets" not in batch.extras:
            return None
        return self._weight * (logits.softmax(1) - batch["te_targets"]).square().mean(1)

    def edit_loss(self, result: Result) -> None:
        if (pull := self.attack_loss(result.outputs[self.step.objective.supervised], result.batch)) is not None:
            result.terms["te"] = pull.mean()
