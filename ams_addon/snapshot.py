"""Makes a frozen copy of someone else's model, and proves that it is one."""

import copy
import itertools
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from ams_addon.isolation import forked_randomness, set_mode

_MATRIX_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)
_CURE = "Pass factory=, a function that builds a fresh model of the same architecture."


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any `torch.compile`, DataParallel and DistributedDataParallel wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    return unwrap(model.get_submodule("_orig_mod")) if "_orig_mod" in dict(model.named_children()) else model


def tensors_of(model: nn.Module) -> list[Tensor]:
    return list(itertools.chain(model.parameters(), model.buffers()))


def total_memory(device: torch.device) -> float:
    """In bytes; infinite where the system does not say."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf


class _DetachDerived(TorchFunctionMode):
    """Pruning, weight norm and cached activations leave non-leaf tensors behind, which `deepcopy` rejects."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def frozen_copy(
    model: nn.Module, factory: Callable[[], nn.Module] | None = None, leave_out: Iterable[object] = ()
) -> nn.Module:
    """A copy in eval mode that takes no gradients. References to the objects in `leave_out` become None."""
    if any(nn.parameter.is_lazy(tensor) for tensor in tensors_of(model)):
        raise ValueError("The model has lazy layers that are not initialised yet. Run one batch through it first.")
    with torch.inference_mode(False), torch.no_grad(), forked_randomness():
        if factory is not None:
            frozen = unwrap(factory())
            if {id(tensor) for tensor in tensors_of(frozen)} & {id(tensor) for tensor in tensors_of(model)}:
                raise ValueError("The factory returns the live student, or part of it. It must build a fresh model.")
            state = model.state_dict()  # sharded tensors are gathered
            frozen.load_state_dict({k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()})
        else:
            try:
                with _DetachDerived():
                    frozen = copy.deepcopy(model, dict.fromkeys(map(id, leave_out)))
            except Exception as error:
                raise ValueError(f"The model cannot be copied ({error}). {_CURE}") from error
            if frozen is model:
                raise ValueError(f"Copying the model returns the live student. {_CURE}")
        for parameter in frozen.parameters():
            parameter.requires_grad_(False).grad = None
        set_mode(frozen, training=True)  # drops eval-mode caches that the copy inherited
        set_mode(frozen, training=False)
    return frozen


def halve(frozen: nn.Module, dtype: torch.dtype) -> None:
    """Cast the weights that autocast would cast on every call. Normalisation keeps its precision."""
    for module in frozen.modules():
        if isinstance(module, _MATRIX_LAYERS):
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.to(dtype)


def lay_out(model: nn.Module, memory_format: torch.memory_format) -> None:
    for parameter in model.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.to(memory_format=memory_format)


@contextmanager
def outside_parametrize_cache() -> Iterator[None]:
    """Inside `parametrize.cached()`, a copy reads and writes the original's cache entries."""
    enabled, parametrize._cache_enabled = parametrize._cache_enabled, 0
    try:
        yield
    finally:
        parametrize._cache_enabled = enabled


def prove_frozen(run: Callable[[Tensor], Tensor], student: nn.Module, x: Tensor) -> Tensor:
    """Check that `run` is a fixed function of its input that owes nothing to the student; return its output."""
    with forked_randomness():
        scratch = x.clone()
        with _poisoned(student):
            isolated = run(scratch)
        with _poisoned(student, fill=False):
            first, second = run(x.clone()), run(x.clone())
    if not same_output(scratch, x):
        raise ValueError("The model changes its input in place, so teachers would see it changed twice. Copy it first.")
    if isolated.isnan().any() and not first.isnan().any():
        raise ValueError(f"The copy still reads the live student, through a closure, hook or patched forward. {_CURE}")
    if not same_output(first, second):
        raise ValueError("The model is random even in eval mode (functional dropout, or traced in train mode?).")
    if not same_output(first, isolated):
        raise ValueError(f"The copy's output depends on the live student. {_CURE}")
    return first


def same_output(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-4, atol=1e-5, equal_nan=True)


@contextmanager
def _poisoned(student: nn.Module, fill: bool = True) -> Iterator[None]:
    """Fill the student with NaN for a moment. Going through `.data` keeps a pending backward pass valid."""
    tensors = [t.data for t in tensors_of(student) if t.layout == torch.strided and 0 not in t.stride()]
    saved = [tensor.clone() for tensor in tensors]
    try:
        for tensor in tensors:
            if fill and tensor.is_floating_point():
                tensor.fill_(torch.nan)
        yield
    finally:
        for tensor, value in zip(tensors, saved, strict=True):
            tensor.copy_(value)


def find_observer_hooks(teacher: nn.Module, run: Callable[[], Tensor]) -> set[int]:
    """Ids of the forward hooks that leave the output alone. On a teacher they would overwrite captured features."""
    observers = set()
    for hooks in [module._forward_hooks for module in teacher.modules() if module._forward_hooks]:
        for key, hook in list(hooks.items()):
            expected, hooks[key] = run(), lambda *_: None
            if same_output(run(), expected):
                observers.add(key)
            hooks[key] = hook
    if observers:
        warnings.warn(
            f"{len(observers)} forward hook(s) only observe the model. They fired on a copy for this one batch, "
            "and teachers will run without them.",
            stacklevel=2,
        )
    return observers
