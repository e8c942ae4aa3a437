"""Measures how much of what each stage learned is later forgotten (Section 3 of the AMS paper)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ams_addon.isolation import eval_mode
from ams_addon.training import Batch, Part, Result, ranks
from ams_addon.training.checkpoint import WRITE_ONCE


def forgetting_scores(matrix: Sequence[Sequence[float]]) -> dict[str, float]:
    """From `matrix[k][j]`, the accuracy on stage j's examples after stage k ≥ j.

    `ff` follows the paper's definition. `ff_tabulated` is 1 - FAA, which is what its tables print.
    """
    final = matrix[-1]
    drops = [max(row[j] for row in matrix[j:-1]) - final[j] for j in range(len(final) - 1)]
    faa = sum(final) / len(final)
    return {"faa": faa, "ff": sum(drops) / max(len(drops), 1), "ff_tabulated": 1 - faa}


@dataclass(eq=False)
class ForgettingTracker(Part, key="forgetting"):
    """Keeps adversarial examples from each stage, and scores them all after every stage. Training is unaffected.

    Args:
        stages: how many equal stages to split the run into, whatever AMS's interval is.
        size: how many examples to try in each stage.
        collect: "learned" spreads them over the stage and keeps those that the model, in eval mode, classified
            correctly when they were made. "last-epoch" keeps every example of the stage's last epoch (Appendix B.1).
    """

    stages: int = 5
    size: int = 2000
    collect: Literal["learned", "last-epoch"] = "learned"
    order = 5  # judges before AWP perturbs the weights

    def setup(self) -> None:
        if self.stages < 1 or self.size < 1:
            raise ValueError("The forgetting tracker needs at least one stage and one example.")
        stages = min(self.stages, self.step.epochs)
        self.stage_ends = [math.ceil(stage * self.step.epochs / stages) for stage in range(1, stages + 1)]
        steps = len(self.step.batches) * self.step.epochs / stages * ranks.world_size()
        # Batches are shuffled, so their first rows at even intervals are a fair sample, and cost no random numbers.
        self._rows, self._stride = math.ceil(self.size / steps), max(1, round(steps / self.size))
        self.sets: list[tuple[Tensor, Tensor]] = []
        self.logits: list[list[Tensor]] = []  # [after stage k][on set j]
        self._pending: list[tuple[Tensor, ...]] = []
        self._steps = 0

    def before_forward(self, batch: Batch) -> None:
        if self.collect == "learned":
            with torch.no_grad(), eval_mode(self.step.model):
                predictions = self.step.engine(batch["x_adv"][: self._rows]).argmax(1)
            batch.extras["learned"] = predictions == batch.labels[: self._rows]

    def commit(self, result: Result) -> None:
        batch, self._steps = result.batch, self._steps + 1
        if self.collect == "learned" and self._steps % self._stride == 0:
            keep = batch["learned"]
        elif self.collect == "last-epoch" and self.step.epoch in self.stage_ends:
            keep = torch.ones_like(batch.labels, dtype=torch.bool)
        else:
            return
        fields = (batch["x_adv"], batch.labels, keep)
        self._pending.append(tuple(ranks.concatenate(field[: len(keep)].clone()) for field in fields))

    def end_epoch(self) -> None:
        if self.step.epoch not in self.stage_ends:
            return
        x, y, keep = (torch.cat([piece.cpu() for piece in field]) for field in zip(*self._pending, strict=True))
        self.sets.append((x[keep], y[keep]))
        self._pending = []
        with torch.no_grad(), eval_mode(self.step.model):
            self.logits.append([self._predict(images) for images, _ in self.sets])

    def matrix(self) -> list[list[float]]:
        """The lower-triangular stage accuracy matrix. A stage that learned no example scores NaN."""
        return [
            [(logits.argmax(1) == y).float().mean().item() for logits, (_, y) in zip(row, self.sets, strict=False)]
            for row in self.logits
        ]

    def forgotten(self, count: int = 4) -> list[dict[str, Any]]:
        """Examples of the first stage that were still right at its end and are wrong now, worst first (Figure 1)."""
        x, y = self.sets[0]
        probabilities = torch.stack([row[0].softmax(1) for row in self.logits], dim=1)
        right, true = probabilities.argmax(2) == y[:, None], probabilities[torch.arange(len(y)), :, y]
        lost = (right[:, 0] & ~right[:, -1]).nonzero()[:, 0]
        worst = lost[(true[lost, -1] - true[lost, 0]).argsort()[:count]]
        return [{"image": x[i].clone(), "label": int(y[i]), "probabilities": probabilities[i].clone()} for i in worst]

    def state_dict(self) -> dict[str, Any]:
        sets = {f"forgetting-{stage}": examples for stage, examples in enumerate(self.sets)}
        return {"steps": self._steps, "pending": self._pending, "logits": self.logits, WRITE_ONCE: sets}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps, self._pending, self.logits = state["steps"], state["pending"], state["logits"]
        self.sets = list(state[WRITE_ONCE].values())

    def _predict(self, images: Tensor) -> Tensor:
        chunks = images.split(self.step.batch_size)
        return torch.cat([self.step.engine(chunk.to(self.step.device)).cpu() for chunk in chunks])
