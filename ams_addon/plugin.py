"""`AMS`: a bank of teachers and a weight, the object that a training loop or an adapter attaches."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ams_addon.bank import StageTeacherBank
from ams_addon.isolation import uncompiled
from ams_addon.loss import rlc_kd_loss
from ams_addon.outputs import looks_like_probabilities, select_logits

LONG_EPOCH_STEPS = 2000
_FORGOTTEN = "ams.loss() ran {} times and ams.end_epoch() never. Call it after each epoch, or no teacher will join."


def default_interval(epochs: int, stages: float = 10) -> int:
    """The interval that splits a run into `stages` stages: the paper's 20 at 200 epochs."""
    return max(1, round(epochs / stages))


class AMS:
    """Adds AMS to a training loop in two lines.

        ams = AMS(model, epochs=200)
        ...
        loss = base_loss + ams.loss(x_adv, logits, y)   # every step
        ams.end_epoch()                                 # every epoch

    Args:
        model: the student.
        weight: λ, the weight of the distillation term.
        interval: epochs between snapshots. Give this or `epochs`.
        epochs: the run's length; an omitted interval is a tenth of it.
        reweight: False weights the teachers equally.
        temperature: see `rlc_kd_loss`.
        ignore_index: samples with this label contribute nothing.
        probabilities: declares that the model ends in a softmax or a sigmoid.
        bank_options: `max_teachers`, `dtype`, `offload`, `factory` and `select`; see `StageTeacherBank`.
    """

    _steps = 0

    def __init__(
        self,
        model: nn.Module,
        weight: float = 0.5,
        interval: int | None = None,
        *,
        epochs: int | None = None,
        reweight: bool = True,
        temperature: float = 1.0,
        ignore_index: int = -100,
        probabilities: bool = False,
        **bank_options: Any,
    ) -> None:
        if not (0 <= weight < math.inf and 0 < temperature < math.inf):
            raise ValueError(f"weight must be at least 0 and temperature above 0, not {weight} and {temperature}.")
        if interval is None:
            if epochs is None or epochs < 1:
                raise ValueError("Give interval= (epochs between snapshots) or epochs= (the length of the run).")
            interval = default_interval(epochs)
        self.weight, self.reweight, self.temperature = weight, reweight, temperature
        self.ignore_index, self.probabilities = ignore_index, probabilities
        self.bank = StageTeacherBank(model, interval, **bank_options)
        if epochs is not None:
            self.bank.check_room(epochs)
            if interval >= epochs and weight:
                warnings.warn(f"No teacher will join: {epochs} epoch(s), and an interval of {interval}.", stacklevel=2)

    def loss(self, x_adv: Tensor, logits: Any, labels: Tensor) -> Tensor:
        """λ times the distillation loss. `logits` is the student's own output on `x_adv`, with its graph."""
        return uncompiled(self._loss)(x_adv, logits, labels)

    def end_epoch(self) -> None:
        """Count an epoch; every `interval` epochs, a snapshot of the model joins the teachers."""
        self.bank.end_epoch()

    def state_dict(self) -> dict[str, Any]:
        """The bank's state. The weight and the other options stay with the constructor."""
        return self.bank.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.bank.load_state_dict(state)

    def __repr__(self) -> str:
        bank = self.bank
        return f"AMS(weight={self.weight}, interval={bank.interval}, epoch={bank.epoch}, teachers={len(bank)})"

    def __del__(self) -> None:
        # Inside a teacher, a copy of this object has no bank.
        if 1 < self._steps < LONG_EPOCH_STEPS and getattr(self.bank, "epoch", None) == 0:
            warnings.warn(_FORGOTTEN.format(self._steps), stacklevel=2)

    def _loss(self, x_adv: Tensor, logits: Any, labels: Tensor) -> Tensor:
        student = select_logits(logits, self.bank.select)
        teachers = self.bank(x_adv) if self.weight and len(student) else student.new_empty(0, *student.shape)
        self._watch(student)
        if self.probabilities:
            student, teachers = _logits_from_probabilities(student, 2), _logits_from_probabilities(teachers, 3)
        return self.weight * rlc_kd_loss(
            student,
            teachers,
            labels,
            reweight=self.reweight,
            temperature=self.temperature,
            ignore_index=self.ignore_index,
        )

    def _watch(self, student: Tensor) -> None:
        if self._steps == 0 and not self.probabilities and looks_like_probabilities(student):
            raise ValueError("The model returns probabilities. Remove its softmax, or pass probabilities=True.")
        self._steps += 1
        if self._steps == LONG_EPOCH_STEPS and self.bank.epoch == 0:
            warnings.warn(_FORGOTTEN.format(self._steps) + " (Fine if one epoch is longer than that.)", stacklevel=3)


def _logits_from_probabilities(probabilities: Tensor, ndim: int) -> Tensor:
    probabilities = probabilities.float()
    if probabilities.ndim < ndim or probabilities.shape[-1] == 1:
        return probabilities.logit(eps=1e-7)
    return probabilities.clamp(min=torch.finfo(torch.float32).tiny).log()
