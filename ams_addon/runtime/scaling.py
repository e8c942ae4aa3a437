"""Keeps gradients within the narrow range of fp16: an attack's, and the weights'."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

_LARGEST_LOGIT_GRADIENT = 16.0  # it may then grow 4,000-fold on its way to the input, or shrink 250,000-fold
_FIRST_LOSS_SCALE = 2.0**12
_STEPS_BEFORE_DOUBLING = 500


def with_scaled_gradient(model: Callable[..., Tensor], x: Tensor, *more: Any, per_sample: bool) -> Tensor:
    """`model(x)`, whose input gradient does not underflow however small the loss's is.

    The gradient is brought to a fixed size as it enters the model, and back as it leaves, both in float32. A model
    whose samples affect each other must not be scaled `per_sample`.
    """
    if not (x.requires_grad and torch.is_grad_enabled()):
        return model(x, *more)
    unit = x.new_ones(())

    def enlarge(gradient: Tensor) -> Tensor:
        nonlocal unit
        largest = gradient.abs().reshape(len(gradient) if per_sample else 1, -1).amax(1)
        unit = (largest / _LARGEST_LOGIT_GRADIENT).clamp(min=torch.finfo(torch.float32).tiny)
        return gradient / unit.view(-1, *[1] * (gradient.ndim - 1))

    inside = x.view_as(x)  # a hook on `x` itself would also scale what reaches it by other routes
    inside.register_hook(lambda gradient: gradient * unit.view(-1, *[1] * (gradient.ndim - 1)))
    logits = model(inside, *more)
    if logits.requires_grad:
        logits.register_hook(enlarge)
    return logits


class LossScaling:
    """Dynamic loss scaling for the training passes. Unless `enabled`, it changes nothing."""

    def __init__(self, device: torch.device, *, enabled: bool) -> None:
        self._device = device
        self._scaler = torch.amp.GradScaler(
            device.type, _FIRST_LOSS_SCALE, growth_interval=_STEPS_BEFORE_DOUBLING, enabled=enabled
        )
        self._may_skip_unseen = not enabled

    def scaled(self, loss: Tensor) -> Tensor:
        """The loss to back-propagate."""
        return self._scaler.scale(loss)

    def unscaled(self, gradients: Iterable[Tensor]) -> list[Tensor]:
        """The true gradients, from those of a `scaled` loss. What overflowed counts as zero."""
        if not self._scaler.is_enabled():
            return list(gradients)
        scale = self.scaled(torch.ones((), device=self._device))
        return [(gradient / scale).nan_to_num_(0.0, 0.0, 0.0) for gradient in gradients]

    def unscale(self, optimizer: torch.optim.Optimizer) -> None:
        """Make the optimiser's gradients the true ones."""
        self._scaler.unscale_(optimizer)

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        """Step, unless the gradients overflowed, and adjust the scale."""
        if not self._may_skip_unseen:  # fused SGD leaves its momentum uninitialised if it skips its first step
            gradients = (parameter.grad for group in optimizer.param_groups for parameter in group["params"])
            self._may_skip_unseen = all(each.isfinite().all() for each in gradients if each is not None)
        if self._may_skip_unseen:
            self._scaler.step(optimizer)
        self._scaler.update()

    def state_dict(self) -> dict[str, Any]:
        """The scale and its history; nothing unless enabled."""
        return self._scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over what `state_dict` returned. A run that had no scaling starts at the first scale."""
        if state:
            self._scaler.load_state_dict(state)
