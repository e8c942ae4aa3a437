"""An exponential moving average of the weights (Gowal et al., 2020)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ams_addon.contract.options import BelowOne, FractionOfRun, NonNegative, checked
from ams_addon.isolation import set_mode
from ams_addon.modules import copy_tensors, unwrap
from ams_addon.teachers.copying import frozen_copy
from ams_addon.training import Order, Part, Result, Traits


class WeightAverage:
    """Keeps the average of a model's weights in `model`, a copy in eval mode.

    Parameters are averaged, after `warmup_steps` in which they just follow. Buffers, BatchNorm's running statistics
    among them, are copied from the live model.

    Example:
        average = WeightAverage(model, decay=0.995)
        average.update()  # after every optimiser step; then evaluate average.model
    """

    @checked
    def __init__(self, model: nn.Module, decay: BelowOne = 0.995, warmup_steps: NonNegative = 0) -> None:
        self.decay = decay
        self.warmup_steps = warmup_steps
        self.steps = 0
        self._live = unwrap(model)
        self.model = frozen_copy(self._live)

    @torch.no_grad()
    def update(self) -> None:
        """Move the average towards the live weights."""
        self.steps += 1
        age = self.steps - self.warmup_steps
        decay = 0.0 if age < 0 else min(self.decay, (1 + age) / (10 + age))
        torch._foreach_lerp_(list(self.model.parameters()), list(self._live.parameters()), 1 - decay)
        self.follow_buffers()

    def follow_buffers(self) -> None:
        """Copy the live model's buffers."""
        copy_tensors(self.model.buffers(), self._live.buffers())
        set_mode(self.model, training=False)

    def state_dict(self) -> dict[str, Any]:
        """The averaged weights and the number of updates."""
        return {"steps": self.steps, "model": self.model.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over what `state_dict` returned."""
        self.model.load_state_dict(state["model"])
        self.steps = state["steps"]


@dataclass(eq=False)
class AveragingPart(Part, key="averaging"):
    """Validates and exports averaged weights.

    Args:
        decay: see `WeightAverage`.
        warmup: the fraction of the run in which the average just follows.
        window: the fraction of the run that the average spans. It sets the decay, which then suits any length.
    """

    decay: BelowOne = 0.995
    warmup: FractionOfRun = 0.025
    window: FractionOfRun | None = None

    order = Order.AVERAGE_WEIGHTS
    traits = Traits(needs_labels=False)

    def setup(self) -> None:
        """Start the average at the model's weights."""
        steps = self.step.epochs * len(self.step.batches)
        decay = self.decay if self.window is None else 1 - 1 / max(self.window * steps, 1)
        self.average = WeightAverage(self.step.model, decay, self.warmup * steps)

    def commit(self, result: Result) -> None:
        """Update the average."""
        self.average.update()

    def end_epoch(self) -> None:
        """Take the buffers on which the ranks have just agreed."""
        self.average.follow_buffers()

    def evaluated_model(self) -> nn.Module:
        """The average."""
        return self.average.model

    def state_dict(self) -> dict[str, Any]:
        """The average's state."""
        return self.average.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the average."""
        self.average.load_state_dict(state)
