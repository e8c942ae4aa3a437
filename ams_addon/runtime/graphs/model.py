"""A frozen model whose passes are replayed, for attacks whose own code cannot be: they decide things on the host."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ams_addon.contract.logits import Classifier, mixes_samples
from ams_addon.isolation import autograd_enabled
from ams_addon.runtime.graphs.function import GraphedFunction
from ams_addon.runtime.graphs.work import Capture, Inputs, Work

CALLS_THAT_REPAY_A_CAPTURE = 20
_SMALLEST_BATCH = 16


class GraphedModel:
    """`model(x)` and its input gradient, each from a graph. Batches are padded to one of a few sizes.

    Args:
        model: a fixed function from a batch to its logits.
        device: a CUDA device.
        batch_size: the size of most batches, which need no padding.
    """

    def __init__(self, model: Classifier, device: torch.device, batch_size: int) -> None:
        self.model = model
        self.graphed = GraphedFunction(device, "the evaluation")
        self._batch_size = batch_size
        self._calls: Counter[Hashable] = Counter()
        self._captures: dict[Hashable, Capture | None] = {}
        self._replays = 0

    def __call__(self, x: Tensor) -> Tensor:
        """The logits, [batch, classes]."""
        if not 0 < len(x) <= self._batch_size or self.graphed.failure:
            return self.model(x)
        size = self._padded_size(len(x))
        differentiable = x.requires_grad and torch.is_grad_enabled()
        key = (size, x.shape[1:], x.dtype, differentiable)
        self._calls[key] += 1
        if self._calls[key] == CALLS_THAT_REPAY_A_CAPTURE:
            self._captures[key] = self._capture(x.detach(), size, differentiable=differentiable)
        capture = self._captures.get(key)
        return self.model(x) if capture is None else _Replayed.apply(x, self, capture)

    def replay_forward(self, capture: Capture, x: Tensor) -> tuple[Tensor, int]:
        """The logits, and the number by which `replay_backward` knows this pass."""
        self._replays += 1
        capture.inputs["x"][: len(x)].copy_(x)
        capture.replays[0]()
        return capture.outputs[0][0][: len(x)].clone(), self._replays

    def replay_backward(self, capture: Capture, x: Tensor, number: int, gradient: Tensor) -> Tensor:
        """The input gradient of that pass, from the `gradient` of its logits."""
        if number != self._replays:  # its activations have been overwritten
            self.replay_forward(capture, x)
        self._replays += 1
        capture.inputs["gradient"][: len(x)].copy_(gradient)
        capture.replays[1]()
        return capture.outputs[1][: len(x)].clone()

    def _padded_size(self, count: int) -> int:
        """Each size is two thirds of the next."""
        size = self._batch_size
        while size * 2 // 3 >= max(count, _SMALLEST_BATCH):
            size = size * 2 // 3
        return size

    def _capture(self, x: Tensor, size: int, *, differentiable: bool) -> Capture | None:
        if mixes_samples(self.model, x):  # padding would change its answers
            return None
        inputs = {"x": x[torch.arange(size, device=x.device) % len(x)].contiguous()}
        if not differentiable:
            return self.graphed.capture_now(Work([self._predict]), inputs)
        logits = self._predict(inputs)[0]
        inputs["gradient"] = torch.arange(logits.numel(), device=x.device).sin().view(logits.shape)
        return self.graphed.capture_now(Work([self._forward, self._backward]), inputs)

    @torch.no_grad()
    def _predict(self, inputs: Inputs) -> tuple[Tensor]:
        return (self.model(inputs["x"]),)

    def _forward(self, inputs: Inputs) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        with autograd_enabled():
            point = inputs["x"].detach().requires_grad_()
            logits = self.model(point)
        return logits.detach(), lambda gradient: torch.autograd.grad(logits, point, gradient)[0]

    @staticmethod
    def _backward(inputs: Inputs, forward: tuple[Tensor, Callable[[Tensor], Tensor]]) -> Tensor:
        return forward[1](inputs["gradient"])


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, model: GraphedModel, capture: Capture) -> Tensor:
        logits, ctx.number = model.replay_forward(capture, x)
        ctx.save_for_backward(x)
        ctx.model = model
        ctx.capture = capture
        return logits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return ctx.model.replay_backward(ctx.capture, *ctx.saved_tensors, ctx.number, gradient), None, None
