"""Experience replay with dynamic gradient calibration (Lin et al., 2024)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ams_addon.contract.options import Count, NonNegative
from ams_addon.isolation import eval_mode
from ams_addon.modules import copy_tensors, tensors_of
from ams_addon.runtime import ranks
from ams_addon.teachers.copying import frozen_copy
from ams_addon.training import Result, Traits
from ams_bench.rivals.replay import ExperienceReplay
from ams_bench.rivals.reservoir import Examples, examples_of, join, select
from ams_bench.rivals.stages import StagedPart


@dataclass(eq=False)
class GradientCalibration(ExperienceReplay, StagedPart, key="dgc"):
    """Adds `weight` times a running estimate of past stages' gradient, corrected every `period` steps.

    A stage's data are the adversarial examples of its last epoch.
    """

    weight: NonNegative = 0.001
    period: Count = 200

    traits = Traits(passes=9, staged=True)

    def setup(self) -> None:
        """Make the anchor: the weights at which the estimate holds."""
        super().setup()
        self.anchor = frozen_copy(self.step.model).requires_grad_()
        self.estimate = [torch.zeros_like(parameter) for parameter in self.anchor.parameters()]
        self.drift = [torch.zeros_like(parameter) for parameter in self.anchor.parameters()]
        self.finished_stages = 0
        self.steps = 0
        self._stage_data: list[Examples] = []

    def edit_gradients(self) -> None:
        """Follow the gradient's drift from the anchor, and add the estimate."""
        if not self.finished_stages:
            return
        replayed = self.buffer.sample(self.step.batch_size)
        change = torch._foreach_sub(self._gradient(self.step.model, replayed), self._gradient(self.anchor, replayed))
        ranks.average_in_place(change)
        torch._foreach_add_(self.drift, change)
        self.steps += 1
        if self.steps % self.period == 0:
            torch._foreach_add_(self.estimate, self.drift, alpha=1 / (self.period * self.finished_stages))
            torch._foreach_zero_(self.drift)
            self._move_anchor()
        for parameter, estimate in zip(self.step.model.parameters(), self.estimate, strict=True):
            if parameter.grad is not None:
                parameter.grad.add_(estimate, alpha=self.weight)

    def commit(self, result: Result) -> None:
        """Collect the stage's data."""
        if self.ends_a_stage():
            self._stage_data.append(examples_of(result))

    def end_epoch(self) -> None:
        """At a stage's end, average its gradient into the estimate."""
        if not self.ends_a_stage():
            return
        data = join(self._stage_data)
        self._stage_data = []
        self.buffer.offer(data)
        if not self.finished_stages:
            self._move_anchor()
        ranks.broadcast_from_first(list(self.anchor.buffers()))
        self.finished_stages += 1
        torch._foreach_mul_(self.estimate, 1 - 1 / self.finished_stages)
        for rows in torch.arange(len(data["y"])).split(self.step.batch_size):
            share = len(rows) / len(data["y"]) / self.finished_stages
            torch._foreach_add_(self.estimate, self._gradient(self.anchor, select(data, rows)), alpha=share)

    def state_dict(self) -> dict[str, Any]:
        """The buffer, the anchor, the estimate and the drift."""
        counts = {"finished_stages": self.finished_stages, "steps": self.steps}
        return super().state_dict() | counts | {"anchor": self.anchor.state_dict(), "sums": self.estimate + self.drift}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over what `state_dict` returned."""
        super().load_state_dict(state)
        self.finished_stages = state["finished_stages"]
        self.steps = state["steps"]
        self._stage_data = []
        self.anchor.load_state_dict(state["anchor"])
        copy_tensors(self.estimate + self.drift, [tensor.to(self.step.device) for tensor in state["sums"]])

    def _move_anchor(self) -> None:
        copy_tensors(tensors_of(self.anchor), tensors_of(self.step.model))

    def _gradient(self, model: nn.Module, examples: Examples) -> list[Tensor]:
        with eval_mode(model):
            loss = F.cross_entropy(self.step.engine.run(model, examples["x"].float()), examples["y"])
        scaling = self.step.scaling
        parameters = list(model.parameters())
        return scaling.unscaled(torch.autograd.grad(scaling.scaled(loss), parameters, materialize_grads=True))
