"""AMS as a part of our own training step."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional as F

from ams_addon.loss import rlc_kd_loss, teacher_weights
from ams_addon.plugin import AMS, default_interval
from ams_addon.training import Part, Result
from ams_addon.training.checkpoint import WRITE_ONCE


@dataclass(eq=False)
class AMSPart(Part, key="ams"):
    """Distils from a snapshot of every finished stage.

    Args:
        weight: λ.
        interval: epochs in a stage; by default the run is split into `stages` stages.
        averaged: snapshot the averaged weights instead of the live ones.
        offload: keep teachers on the CPU.
    """

    weight: float = 0.5
    interval: int | None = None
    stages: float = 10
    reweight: bool = True
    temperature: float = 1.0
    max_teachers: int | None = None
    averaged: bool = False
    offload: bool = False

    def setup(self) -> None:
        step = self.step
        if self.stages < 1:
            raise ValueError(f"stages must be at least 1, not {self.stages}.")
        if self.averaged and step.evaluated_model() is step.model:
            raise ValueError("Averaged teachers need weight averaging: add the `averaging` part.")
        self.ams = AMS(
            step.evaluated_model() if self.averaged else step.objective.student(),
            self.weight,
            default_interval(step.epochs, self.stages) if self.interval is None else self.interval,
            epochs=step.epochs,
            temperature=self.temperature,
            max_teachers=self.max_teachers,
            offload=self.offload,
            dtype=torch.bfloat16 if step.acceleration.bf16 else None,
        )
        self.ams.bank.call = step.engine.run
        self._rehearsed = False

    def signature(self) -> tuple[int, ...]:
        return tuple(self.ams.bank.teachers)

    def capturable(self) -> bool:
        return not self.offload

    def edit_loss(self, result: Result) -> None:
        if not self.weight or (self._rehearsed and not len(self.ams.bank)):
            return
        lesson, self._rehearsed = self.step.objective.lesson(result), True
        teachers = self.ams.bank(lesson.inputs)
        if not len(teachers):
            return
        heads = teachers.split([logits.shape[1] for logits in lesson.logits], dim=2)
        options: dict[str, Any] = {"reweight": self.reweight, "temperature": self.temperature, "check": False}
        losses = [rlc_kd_loss(*head, **options) for head in zip(lesson.logits, heads, lesson.labels, strict=True)]
        result.terms[self.key] = self.weight * lesson.weight * torch.stack(losses).mean()
        if self.reweight:
            one_hot = torch.zeros_like(heads[-1][0]).scatter_(1, F.relu(lesson.labels[-1])[:, None], 1.0)
            result.metrics["teacher_share"] = teacher_weights(heads[-1], one_hot).mean(1)

    def report(self) -> dict[str, Any]:
        return {"teachers": len(self.ams.bank), "teacher_epochs": list(self.ams.bank.teachers)}

    def end_epoch(self) -> None:
        if self.weight and self.step.epoch < self.step.epochs:  # the last snapshot would never teach
            self.ams.end_epoch()

    def state_dict(self) -> dict[str, Any]:
        state = self.ams.state_dict()
        teachers = state.pop("teachers")
        return {**state, WRITE_ONCE: {f"{self.key}-teacher-{epoch}": teacher for epoch, teacher in teachers.items()}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        teachers = {int(name.rpartition("-")[2]): teacher for name, teacher in state[WRITE_ONCE].items()}
        self.ams.load_state_dict({**state, "teachers": teachers})
