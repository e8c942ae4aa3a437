"""Keeps our work from disturbing the caller's: its modes, its random generators and its compiled code."""

import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch
from torch import Tensor, nn


def uncompiled[Function: Callable](function: Function) -> Function:
    """`function`, hidden from `torch.compile`, which would recompile a loop over teachers for each new one."""
    compiler_in_use = "torch._dynamo" in sys.modules  # importing it only to say so would take seconds
    return torch.compiler.disable(function) if compiler_in_use else function


def set_mode(model: nn.Module, *, training: bool) -> None:
    """Switch every submodule, even where an overridden `train()` holds some back.

    It passes through training mode, in which models such as LeViT drop the caches that they derive from their weights.
    """
    model.train()
    model.train(training)
    for module in model.modules():
        module.training = training


@contextmanager
def preserved_modes(model: nn.Module) -> Iterator[None]:
    """Restore each submodule's own mode afterwards: `model.train()` alone would unfreeze a frozen BatchNorm."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        model.train(modes[model])
        for module, training in modes.items():
            module.training = training


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode for the length of the block."""
    with preserved_modes(model):
        set_mode(model, training=False)
        yield


@contextmanager
def preserved_values(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Lend those of `tensors` that can be written to, and undo any change. A pending backward pass stays valid."""
    dense = (tensor.data for tensor in tensors if tensor.layout == torch.strided)
    writable = [tensor for tensor in dense if 0 not in tensor.stride()]
    saved = [tensor.clone() for tensor in writable]
    try:
        yield writable
    finally:
        for tensor, value in zip(writable, saved, strict=True):
            tensor.copy_(value)


def preserved_buffers(model: nn.Module) -> AbstractContextManager[object]:
    """Undo updates of running statistics. Back-propagate inside the block."""
    return preserved_values(model.buffers())


@contextmanager
def autograd_enabled() -> Iterator[None]:
    """Record gradients even inside the caller's `no_grad` or `inference_mode`."""
    with torch.inference_mode(mode=False), torch.enable_grad():
        yield


def usable_in_autograd(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if it was made in inference mode. Call it inside `autograd_enabled`."""
    return tensor.clone() if tensor.is_inference() else tensor


def seed_everything(*key: int) -> None:
    """Seed torch, NumPy and Python from a key such as (seed, epoch, rank)."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)  # the model need not be on the current device
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def host_random_state() -> bytes:
    """It changes whenever torch, NumPy or Python draws a number on the CPU."""
    return pickle.dumps([torch.get_rng_state().tolist(), np.random.get_state(), random.getstate()])


@contextmanager
def forked_randomness(*key: int) -> Iterator[None]:
    """Restore torch's, NumPy's and Python's generators afterwards. With a key, seed them first."""
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    mps_state = torch.mps.get_rng_state() if torch.backends.mps.is_available() else None
    try:
        with torch.random.fork_rng(devices=list(devices), device_type="cuda"):
            if key:
                seed_everything(*key)
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        if mps_state is not None:
            torch.mps.set_rng_state(mps_state)
