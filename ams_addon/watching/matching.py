"""Tells the clean batch from the adversarial one among the passes of a model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ams_addon.contract.errors import UserError
from ams_addon.contract.inputs import Inputs, first_tensor
from ams_addon.watching.passes import ModelPass

_BY_HAND = "Call ams.loss(x_adv, logits, y) where those are known."
_ROUNDINGS = 4  # by which a normalised or cast batch may miss the exact one


@dataclass(frozen=True)
class WatchedBatch:
    """A pass, or the part of it that is one batch, where a loop joins several into one pass."""

    inputs: Inputs
    output: Any
    rows: slice


def adversarial_batch(passes: Sequence[ModelPass], x: Inputs) -> WatchedBatch | None:
    """The one that is not the clean batch `x`, normalised or not. None if they all are."""
    size = len(first_tensor(x))
    batches = [batch for each in passes for batch in _batches_within(each, size)]
    if not batches:
        sizes = ", ".join(str(len(first_tensor(each.inputs))) for each in passes)
        raise UserError(f"x has {size} samples, and the passes behind this loss have {sizes}. {_BY_HAND}")
    distinct: list[WatchedBatch] = []
    for batch in batches:
        if not _is_clean(batch.inputs, x) and not any(_are_equal(batch.inputs, each.inputs) for each in distinct):
            distinct.append(batch)
    if len(distinct) > 1:
        raise UserError(
            f"The loss rests on {len(distinct)} different batches that are not x, so which is the adversarial one "
            f"cannot be told. Pass as x the clean batch, after any augmentation. Or: {_BY_HAND}"
        )
    return distinct[0] if distinct else None


def check_came_from(passes: Sequence[ModelPass], x_adv: Inputs) -> None:
    """Refuse logits, which have these passes behind them, if the model got something other than `x_adv`."""
    batches = [batch for each in passes for batch in _batches_within(each, len(first_tensor(x_adv)))]
    if not batches or any(_are_equal(batch.inputs, x_adv) for batch in batches):
        return
    if any(_is_clean(batch.inputs, x_adv) for batch in batches):
        fault = "The model got a rescaled x_adv, and teachers need the same: pass it as it is after normalising."
    else:
        fault = "Pass the logits of the adversarial batch, with the very tensor that the model got."
    raise UserError(f"These logits did not come from this x_adv. {fault} If it is meant, give AMS check=False.")


def _batches_within(model_pass: ModelPass, size: int) -> Iterator[WatchedBatch]:
    length = len(first_tensor(model_pass.inputs))
    if not size or length % size:
        return
    for start in range(0, length, size):
        rows = slice(start, start + size)

        def part(tensor: Tensor, rows: slice = rows) -> Tensor:
            return tensor.detach()[rows] if tensor.ndim and len(tensor) == length else tensor

        yield WatchedBatch(tree_map_only(Tensor, part, model_pass.inputs), model_pass.output, rows)


def _float_tensors(inputs: Inputs) -> list[Tensor]:
    tensors = [leaf.detach() for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor) and leaf.ndim]
    return [tensor for tensor in tensors if tensor.is_floating_point()] or tensors


def _are_equal(got: Inputs, given: Inputs) -> bool:
    """Whether each tensor of `given` is among those that the model `got`, up to a cast."""
    return all(any(_is_cast_of(each, tensor) for each in _float_tensors(got)) for tensor in _float_tensors(given))


def _is_clean(got: Inputs, x: Inputs) -> bool:
    return all(any(_is_rescaled(each, tensor) for each in _float_tensors(got)) for tensor in _float_tensors(x))


def _is_cast_of(got: Tensor, given: Tensor) -> bool:
    return got.numel() == given.numel() and torch.equal(got, given.to(got).reshape(got.shape))


def _is_rescaled(got: Tensor, given: Tensor) -> bool:
    """Whether `got` is `given` with a scale and a shift for each channel, as normalising makes it."""
    if got.numel() != given.numel() or not got.is_floating_point():
        return _is_cast_of(got, given)
    if _is_cast_of(got, given):
        return True
    target = got.reshape(given.shape).float()
    source = given.to(target)
    axes = [axis for axis in range(source.ndim) if axis != 1]
    if source.numel() <= 2 * source.shape[1:2].numel():  # a line runs through any two points
        return False
    centred_source = source - source.mean(axes, keepdim=True)
    centred_target = target - target.mean(axes, keepdim=True)
    variance = centred_source.square().mean(axes, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    scale = (centred_source * centred_target).mean(axes, keepdim=True) / variance
    error = (centred_target - scale * centred_source).square().mean(axes).sqrt()
    resolution = max(torch.finfo(got.dtype).eps / 8, 1e-5)
    return bool((error <= _ROUNDINGS * resolution * target.square().mean(axes).sqrt()).all())
