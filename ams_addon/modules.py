"""Small operations on any `nn.Module`."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ams_addon.contract.errors import UserError

_MATRIX_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any `torch.compile`, DataParallel and DistributedDataParallel wrappers."""
    if not isinstance(model, nn.Module):
        raise UserError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    if "_orig_mod" in dict(model.named_children()):
        return unwrap(model.get_submodule("_orig_mod"))
    return model


def tensors_of(model: nn.Module) -> list[Tensor]:
    """The parameters, then the buffers."""
    return list(itertools.chain(model.parameters(), model.buffers()))


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in nested tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def first_float_tensor(model: nn.Module) -> Tensor:
    """A tensor that tells the model's device and precision."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))


@torch.no_grad()
def copy_tensors(targets: Iterable[Tensor], sources: Iterable[Tensor], *, non_blocking: bool = False) -> None:
    """Copy each source into its target, in few kernels. For `non_blocking`, sources on the CPU must not change."""
    pairs_by_types = defaultdict(list)  # a fused copy needs one pair of types
    for target, source in zip(targets, sources, strict=True):
        pairs_by_types[target.dtype, source.dtype].append((target, source))
    for pairs in pairs_by_types.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs], non_blocking)


def cast_matrix_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast, in place, the weights that autocast would cast on every call. Normalisation keeps its precision."""
    for module in model.modules():
        if isinstance(module, _MATRIX_LAYERS):
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.to(dtype)


def set_memory_format(model: nn.Module, memory_format: torch.memory_format) -> None:
    """Lay out the convolutions' weights anew, in place. Use it only on our own copies."""
    for parameter in model.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.to(memory_format=memory_format)
