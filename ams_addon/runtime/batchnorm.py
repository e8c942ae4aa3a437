"""A cheaper backward pass through BatchNorm, for copies of a model that only ever yield input gradients."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def skip_batchnorm_weight_gradients(copy: nn.Module) -> None:
    """Change each BatchNorm2d of `copy`, in place, to one whose eval-mode backward pass is a single product.

    Only a CPU gains. On a GPU the further launches would cost more than they save.
    """
    for module in copy.modules():
        if type(module) is nn.BatchNorm2d and module.affine and module.track_running_stats and module.weight.is_cpu:
            module.__class__ = _InputGradientBatchNorm2d


class _InputGradientBatchNorm2d(nn.BatchNorm2d):
    def forward(self, input: Tensor) -> Tensor:
        if self.training or not input.requires_grad or torch.compiler.is_compiling():
            return super().forward(input)
        return _InputGradientOnly.apply(input, self)


class _InputGradientOnly(torch.autograd.Function):
    """PyTorch's CPU kernel also sums the weights' gradients, unasked."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Any) -> Tensor:
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        ctx.scale = scale.to(x.dtype).view(1, -1, 1, 1)
        return F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient * ctx.scale, None
