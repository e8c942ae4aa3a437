"""Muon (Jordan et al., 2024) for convolutions, with AdamW for the other parameters."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ams_addon.contract.options import BelowOne, NonNegative, checked
from ams_addon.runtime.hardware import has_fast_bf16

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 3


class Muon(torch.optim.Optimizer):
    """Orthogonalises each convolution's update, which gains most in short runs.

    A convolution's step is relative to the size of its weights, which stays as it began, so it needs no weight decay
    and suits any initialisation. torch's Muon takes only matrices, and timm's is bf16 even where that is emulated.

    Args:
        params: parameters or groups. Those with three axes or more are convolutions.
        lr: the convolutions' rate.
        momentum: their Nesterov momentum.
        other_rate: AdamW's rate for the rest, as a share of `lr`.
        weight_decay: AdamW's, for the rest.

    Example:
        optimizer = Muon(model.parameters(), lr=0.1)
    """

    @checked
    def __init__(
        self,
        params: Iterable[Any],
        lr: NonNegative = 0.1,
        momentum: BelowOne = 0.7,
        other_rate: NonNegative = 0.1,
        weight_decay: NonNegative = 0.0,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "momentum": momentum, "other_rate": other_rate, "weight_decay": weight_decay}
        )

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """One update. Returns what `closure` does, which computes the loss and its gradients."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            trained = [parameter for parameter in group["params"] if parameter.grad is not None]
            for parameter in filter(_is_convolution, trained):
                self._step_convolution(parameter, group)
            self._step_others([parameter for parameter in trained if not _is_convolution(parameter)], group)
        return loss

    def _step_convolution(self, weight: Any, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state.update(momentum_buffer=torch.zeros_like(weight), norm=weight.norm())
        velocity = state["momentum_buffer"].mul_(group["momentum"]).add_(weight.grad)
        # With the input channels last, which costs no copy in the channels-last layout.
        heading = weight.grad.add(velocity, alpha=group["momentum"]).movedim(1, -1)
        update = orthogonalised(heading.reshape(len(weight), -1)).reshape(heading.shape).movedim(-1, 1)
        weight.addcmul_(update, state["norm"], value=-group["lr"] / math.sqrt(len(weight)))
        weight.mul_(state["norm"] / weight.norm().clamp(min=1e-12))

    def _step_others(self, parameters: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state.update(step=torch.zeros(()), mean=torch.zeros_like(parameter), square=torch.zeros_like(parameter))
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],
            [state["mean"] for state in states],
            [state["square"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            foreach=bool(parameters),
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=group["lr"] * group["other_rate"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )


def orthogonalised(matrix: Tensor) -> Tensor:
    """`matrix` with its singular values brought near 1, by Newton-Schulz iterations."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix
    x = (x / x.norm().clamp(min=1e-20)).to(torch.bfloat16 if has_fast_bf16(x.device) else torch.float32)
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return (x.T if is_tall else x).to(matrix.dtype)


def _is_convolution(parameter: Tensor) -> bool:
    return parameter.ndim > 2 and len(parameter) > 1  # a class token or a position embedding has one row
