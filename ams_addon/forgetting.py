"""Measures how much of what each stage learned is later forgotten (Section 3 of the AMS paper)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ams_addon.contract.logits import predict_in_chunks
from ams_addon.contract.options import Count
from ams_addon.isolation import eval_mode
from ams_addon.runtime import ranks
from ams_addon.storage.checkpoint import WRITE_ONCE
from ams_addon.training import Batch, Order, Part, Result, Traits


def forgetting_scores(matrix: Sequence[Sequence[float]]) -> dict[str, float]:
    """The final average accuracy `faa` and the final forgetting `ff`.

    `matrix[k][j]` is the accuracy on stage j's examples after stage k ≥ j. `ff` follows the paper's definition.
    `ff_tabulated` is 1 - FAA, which is what its tables print.
    """
    final = matrix[-1]
    drops = [max(row[stage] for row in matrix[stage:-1]) - final[stage] for stage in range(len(final) - 1)]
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

    stages: Count = 5
    size: Count = 2000
    collect: Literal["learned", "last-epoch"] = "learned"

    order = Order.OBSERVE
    traits = Traits(observes_only=True)

    def setup(self) -> None:
        """Plan the stages, and which rows of which steps to sample."""
        epochs = self.step.epochs
        stages = min(self.stages, epochs)
        self.stage_ends = [math.ceil(stage * epochs / stages) for stage in range(1, stages + 1)]
        # Batches are shuffled, so their first rows at even intervals are a fair sample, and cost no random numbers.
        batches_in_stage = len(self.step.batches) * epochs / stages * ranks.world_size()
        self._rows_sampled = math.ceil(self.size / batches_in_stage)
        self._stride = max(1, round(batches_in_stage / self.size))
        self.sets: list[tuple[Tensor, Tensor]] = []  # each stage's examples and labels
        self.logits: list[list[Tensor]] = []  # [after stage k][on set j]
        self._pending: list[tuple[Tensor, ...]] = []
        self._steps = 0

    def before_forward(self, batch: Batch) -> None:
        """Note which of the sampled rows the model gets right."""
        if self.collect == "learned":
            predictions = self._predict(batch["x_adv"][: self._rows_sampled]).argmax(1)
            batch.extras["learned"] = predictions == batch.labels[: self._rows_sampled]

    def commit(self, result: Result) -> None:
        """Set this step's examples aside."""
        batch = result.batch
        self._steps += 1
        if self.collect == "learned" and self._steps % self._stride == 0:
            keep = batch["learned"]
        elif self.collect == "last-epoch" and self.step.epoch in self.stage_ends:
            keep = torch.ones_like(batch.labels, dtype=torch.bool)
        else:
            return
        fields = (batch["x_adv"], batch.labels, keep)
        self._pending.append(tuple(ranks.concatenate(field[: len(keep)].clone()) for field in fields))

    def end_epoch(self) -> None:
        """At a stage's end, close its set and score every set so far."""
        if self.step.epoch not in self.stage_ends:
            return
        x, y, keep = (torch.cat([piece.cpu() for piece in field]) for field in zip(*self._pending, strict=True))
        self.sets.append((x[keep], y[keep]))
        self._pending = []
        self.logits.append([self._predict(images).cpu() for images, _ in self.sets])

    def matrix(self) -> list[list[float]]:
        """The lower-triangular stage accuracy matrix. A stage that learned no example scores NaN."""
        return [
            [(logits.argmax(1) == y).float().mean().item() for logits, (_, y) in zip(row, self.sets, strict=False)]
            for row in self.logits
        ]

    def forgotten(self, count: int = 4) -> list[dict[str, Any]]:
        """Examples of the first stage that were still right at its end and are wrong now, worst first (Figure 1).

        Each has its "image", its "label", and its "probabilities" after each stage, [stages, classes].
        """
        x, y = self.sets[0]
        probabilities = torch.stack([row[0].softmax(1) for row in self.logits], dim=1)
        right = probabilities.argmax(2) == y[:, None]
        confidence = probabilities[torch.arange(len(y)), :, y]
        lost = (right[:, 0] & ~right[:, -1]).nonzero()[:, 0]
        worst = lost[(confidence[lost, -1] - confidence[lost, 0]).argsort()[:count]]
        return [{"image": x[i].clone(), "label": int(y[i]), "probabilities": probabilities[i].clone()} for i in worst]

    def state_dict(self) -> dict[str, Any]:
        """The scores so far, with each finished set written once."""
        sets = {f"forgetting-{stage}": examples for stage, examples in enumerate(self.sets)}
        return {"steps": self._steps, "pending": self._pending, "logits": self.logits, WRITE_ONCE: sets}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over what `state_dict` returned."""
        self._steps = state["steps"]
        self._pending = state["pending"]
        self.logits = state["logits"]
        self.sets = list(state[WRITE_ONCE].values())

    def _predict(self, images: Tensor) -> Tensor:
        with eval_mode(self.step.model):
            return predict_in_chunks(self.step.engine, images, self.step.batch_size, self.step.device)
