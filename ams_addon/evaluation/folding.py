"""Folds BatchNorm into the convolution before it, in a model that will never train again."""

from collections import Counter
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from ams_addon.contract.logits import same_output
from ams_addon.isolation import autograd_enabled
from ams_addon.teachers.copying import frozen_copy

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def folded_copy(model: nn.Module, x: Tensor) -> nn.Module:
    """A frozen copy of an eval-mode `model`, folded wherever that leaves its output on the batch `x` as it is."""
    copy = frozen_copy(model)
    for convolution, norm in _foldable_pairs(copy, x):
        weight, bias = fuse_conv_bn_weights(
            convolution.weight, convolution.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        convolution.weight = weight
        convolution.bias = bias
        norm.__class__ = nn.Identity
    copy.requires_grad_(requires_grad=False)
    with torch.no_grad():
        return copy if same_output(copy(x), model(x)) else frozen_copy(model)


def _foldable_pairs(model: nn.Module, x: Tensor) -> list[tuple[Any, Any]]:
    """Each convolution whose output goes to one BatchNorm and nowhere else, with that BatchNorm.

    They are read from the autograd graph of one pass, since many models cannot be traced symbolically.
    """
    calls: Counter[nn.Module] = Counter()
    made_by = {}
    read_by = {}

    def note(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls[module] += 1
        if type(module) in _CONVOLUTIONS:
            made_by[output.grad_fn] = module
        elif inputs and module.running_mean is not None and inputs[0].grad_fn is not None:
            read_by[inputs[0].grad_fn] = module

    with ExitStack() as stack, autograd_enabled():
        for module in model.modules():
            if type(module) in (*_CONVOLUTIONS, *_NORMS):  # a subclass may do more
                stack.enter_context(module.register_forward_hook(note))
        uses = _count_uses(model(x.detach().clone().requires_grad_()))
    pairs = [(made_by[node], norm) for node, norm in read_by.items() if node in made_by and uses[node] == 1]
    return [(convolution, norm) for convolution, norm in pairs if calls[convolution] == calls[norm] == 1]


def _count_uses(output: Tensor) -> Counter[Any]:
    """For each node behind `output`, how many others read its result."""
    uses: Counter[Any] = Counter()
    waiting = [output.grad_fn]
    while waiting:
        for node, _ in getattr(waiting.pop(), "next_functions", ()):
            uses[node] += 1
            if uses[node] == 1:
                waiting.append(node)
    return uses
