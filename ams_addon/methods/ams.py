"""AMS as a part of our own training step."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ams_addon.contract.errors import UserError
from ams_addon.contract.labels import label_distribution
from ams_addon.contract.options import AtLeastOne, Count, NonNegative, Positive
from ams_addon.loss import teacher_weights
from ams_addon.plugin import AMS, default_interval
from ams_addon.storage.checkpoint import WRITE_ONCE
from ams_addon.training import Batch, Part, Result, Traits
from ams_addon.training.parts import DistillationInputs


@dataclass(eq=False)
class AMSPart(Part, key="ams"):
    """Distils from a snapshot of every finished stage. Its `ams` is the `AMS` object.

    Args:
        weight: λ.
        interval: epochs in a stage; by default the run is split into `stages` stages.
        stages: see `interval`.
        reweight: False weights the teachers equally.
        temperature: see `rlc_kd_loss`.
        max_teachers: keep only this many, the newest.
        averaged: snapshot the averaged weights instead of the live ones.
        offload: keep teachers on the CPU.
        teachers_per_step: distil from only this many in each step, in turn.
        clean: teachers see the clean image, where the paper shows them the adversarial one.
        ramp: λ rises linearly over the epochs, and reaches `weight` in the last.
    """

    weight: NonNegative = 0.5
    interval: Count | None = None
    stages: AtLeastOne = 10
    reweight: bool = True
    temperature: Positive = 1.0
    max_teachers: Count | None = None
    averaged: bool = False
    offload: bool = False
    teachers_per_step: Count | None = None
    clean: bool = False
    ramp: bool = False

    traits = Traits(needs_labels=False, needs_attack=True, passes=4.5, staged=True)

    def setup(self) -> None:
        """Build the `AMS`, with teachers that run as the student does."""
        step = self.step
        if self.averaged and step.evaluated_model() is step.model:
            raise UserError("Averaged teachers need weight averaging: add the `averaging` part.")
        self.ams = AMS(
            step.evaluated_model() if self.averaged else step.objective.student(),
            self.weight,
            self.interval or default_interval(step.epochs, self.stages),
            epochs=step.epochs,
            reweight=self.reweight,
            temperature=self.temperature,
            check=False,
            max_teachers=self.max_teachers,
            teachers_per_step=self.teachers_per_step,
            offload=self.offload,
            graph=False,  # the step has its own
            dtype=step.engine.half,
            runner=step.engine.run,
        )
        self._share_of_weight = torch.ones((), device=step.device)  # there, so that a CUDA graph sees it change

    def begin_epoch(self) -> None:
        """Climb the ramp."""
        if self.ramp:
            self._share_of_weight.fill_(self.step.epoch / self.step.epochs)

    def passes(self) -> float:
        """Fewer with fewer teachers."""
        return min(self.traits.passes, self.teachers_per_step or math.inf, self.max_teachers or math.inf)

    def signature(self) -> Hashable:
        """The teachers' epochs; or only the number of seats, where they take turns."""
        bank = self.ams.bank
        return min(len(bank), self.teachers_per_step) if self.teachers_per_step else tuple(bank.teachers)

    def prepare(self, batch: Batch) -> None:
        """Seat the teachers whose turn it is."""
        self.ams.bank.seat_next_teachers()

    def edit_loss(self, result: Result) -> None:
        """Add the term, and each teacher's mean share of the weight as a metric."""
        if not self.weight:
            return
        given = self.step.objective.distillation_inputs(result)
        inputs = given.clean_inputs if self.clean else given.inputs
        if inputs is None:
            raise UserError(f"Teachers cannot see the clean image under {self.step.objective.key}. Set clean to false.")
        if not len(self.ams.bank):
            self.ams.bank(inputs)  # its first call tries a snapshot
            return
        term = given.weight * self.ams.loss(inputs, given.logits, given.labels, heads=given.heads)
        result.terms[self.key] = self._share_of_weight * term
        if self.reweight and not self.teachers_per_step:
            result.metrics["teacher_share"] = self._teacher_shares(given)

    def report(self) -> dict[str, Any]:
        """The teachers of this epoch."""
        return {"teachers": len(self.ams.bank), "teacher_epochs": list(self.ams.bank.teachers)}

    def end_epoch(self) -> None:
        """Count the epoch, except the last, whose snapshot would never teach."""
        if self.weight and self.step.epoch < self.step.epochs:
            self.ams.end_epoch()

    def state_dict(self) -> dict[str, Any]:
        """The bank's state, with each teacher written once."""
        state = self.ams.state_dict()
        teachers = state.pop("teachers")
        return {**state, WRITE_ONCE: {f"{self.key}-teacher-{epoch}": teacher for epoch, teacher in teachers.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the bank."""
        teachers = {int(name.rpartition("-")[2]): teacher for name, teacher in state[WRITE_ONCE].items()}
        self.ams.load_state_dict({**state, "teachers": teachers})
        if self.ams.bank.epoch < self.step.epoch:  # the saved epoch was the last of a shorter run
            self.end_epoch()

    def _teacher_shares(self, given: DistillationInputs) -> Tensor:
        """[teachers]; of the last head, where there are several."""
        logits = self.ams.teacher_logits
        labels = given.labels
        assert logits is not None
        if given.heads is not None:
            logits = logits[..., -given.heads[-1] :]
            labels = labels[:, -1].clamp(min=0)
        targets = label_distribution(labels, len(labels), logits.shape[-1], ignore_index=-100, check=False)
        return teacher_weights(logits, targets).mean(1)
