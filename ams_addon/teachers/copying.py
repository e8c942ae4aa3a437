"""Makes a frozen copy of someone else's model: one in eval mode, whose weights take no gradient."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ams_addon.contract.errors import UserError
from ams_addon.isolation import forked_randomness, set_mode
from ams_addon.modules import tensors_of, unwrap
from ams_addon.watching.hooks import drop_idle_hooks

ModelFactory = Callable[[], nn.Module]
FACTORY_CURE = "Pass factory=, a function that builds a fresh model of the same architecture."


def frozen_copy(model: nn.Module, factory: ModelFactory | None = None, leave_out: Iterable[object] = ()) -> nn.Module:
    """A copy of `model` in eval mode that takes no gradients.

    Args:
        model: it is left as it was, and so are the random generators.
        factory: builds a fresh model to load the weights into, in place of `copy.deepcopy`.
        leave_out: objects that the model refers to, and that the copy should hold as None.
    """
    if any(nn.parameter.is_lazy(tensor) for tensor in tensors_of(model)):
        raise UserError("The model has lazy layers that are not initialised yet. Run one batch through it first.")
    with torch.inference_mode(mode=False), torch.no_grad(), forked_randomness():
        frozen = _deep_copy(model, leave_out) if factory is None else _rebuild(model, factory)
        for parameter in frozen.parameters():
            parameter.requires_grad = False
            parameter.grad = None
        set_mode(frozen, training=False)
        drop_idle_hooks(frozen)
    return frozen


def _deep_copy(model: nn.Module, leave_out: Iterable[object]) -> nn.Module:
    already_copied = dict.fromkeys(map(id, leave_out))
    try:
        with _DetachDerivedTensors():
            copied = copy.deepcopy(model, already_copied)
    except Exception as error:
        raise UserError(f"The model cannot be copied ({error}). {FACTORY_CURE}") from error
    if copied is model:
        raise UserError(f"Copying the model returns the live student. {FACTORY_CURE}")
    return copied


def _rebuild(model: nn.Module, factory: ModelFactory) -> nn.Module:
    fresh = unwrap(factory())
    if set(map(id, tensors_of(fresh))) & set(map(id, tensors_of(model))):
        raise UserError("The factory returns the live student, or part of it. It must build a fresh model.")
    fresh.load_state_dict({name: _gathered(tensor) for name, tensor in model.state_dict().items()})
    return fresh


def _gathered(tensor: Any) -> Any:
    """FSDP keeps only a shard of each tensor on each rank."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class _DetachDerivedTensors(TorchFunctionMode):
    """Pruning, weight norm and cached activations leave non-leaf tensors behind, which `deepcopy` rejects."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))
