"""An exponential moving average of the weights (Gowal et al., 2020)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ams_addon.isolation import set_mode
from ams_addon.snapshot import frozen_copy, unwrap
from ams_addon.training import Part, Result
from ams_addon.training.engine import copy_tensors


class WeightAverage:
    """Call `update()` after every optimiser step, and evaluate `model`.

    Parameters are averaged, after `warmup_steps` in which they just follow. Buffers, BatchNorm's running statistics
    among them, are copied from the live model.
    """

    def __init__(self, model: nn.Module, decay: float = 0.995, warmup_steps: float = 0) -> None:
        if not 0 <= decay < 1:
            raise ValueError(f"decay must be at least 0 and below 1, not {decay}.")
        self._live, self.decay, self.warmup_steps, self.steps = unwrap(model), decay, warmup_steps, 0
        self.model = frozen_copy(self._live)

    @torch.no_grad()
    def update(self) -> None:
        self.steps += 1
        age = self.steps - self.warmup_steps
        decay = 0.0 if age < 0 else min(self.decay, (1 + age) / (10 + age))
        torch._foreach_lerp_(list(self.model.parameters()), list(self._live.parameters()), 1 - decay)
        self.follow_buffers()

    def follow_buffers(self) -> None:
        copy_tensors(self.model.buffers(), self._live.buffers())
        self.model.train()  # drops caches derived from the old weights
        set_mode(self.model, training=False)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "model": self.model.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.steps = state["steps"]


@dataclass(eq=False)
class AveragingPart(Part, key="averaging"):
    """Validates and exports averaged weights. `warmup` is a fraction of the run."""

    decay: float = 0.995
    warmup: float = 0.025
    order = 15

    def setup(self) -> None:
        step = self.step
        self.average = WeightAverage(step.model, self.decay, self.warmup * step.epochs * len(step.batches))

    def commit(self, result: Result) -> None:
        self.average.update()

    def end_epoch(self) -> None:
        self.average.follow_buffers()

    def evaluated_model(self) -> nn.Module:
        return self.average.model

    def state_dict(self) -> dict[str, Any]:
        return self.average.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.average.load_state_dict(state)
