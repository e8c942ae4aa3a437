"""Keeps our work from disturbing the caller's: its modes, its random generators and its compiled code."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch
from torch import nn

Function = TypeVar("Function", bound=Callable)


def uncompiled(function: Function) -> Function:
    """A compiled loop over teachers would recompile for each new one. Importing the compiler takes seconds, so it
    is told only if it is already there."""
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function


def set_mode(model: nn.Module, training: bool) -> None:
    """Switch every submodule, even where an overridden `train()` holds some back."""
    model.train(training)
    for module in model.modules():
        module.training = training


@contextmanager
def preserved_modes(model: nn.Module) -> Iterator[None]:
    """Restore each submodule's own mode: `model.train()` would thaw a frozen BatchNorm."""
    root_mode, modes = model.training, [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        model.train(root_mode)  # some models drop their eval-mode caches here
        for module, training in modes:
            module.training = training


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    with preserved_modes(model):
        set_mode(model, training=False)
        yield


@contextmanager
def preserved_buffers(model: nn.Module) -> Iterator[None]:
    """Undo updates of running statistics. Back-propagate inside the block."""
    buffers = list(model.buffers())
    saved = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        for buffer, value in zip(buffers, saved, strict=True):
            buffer.data.copy_(value)


def seed_everything(*key: int) -> None:
    """Seed torch, NumPy and Python from a key such as (seed, epoch, rank)."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def forked_randomness(*key: int) -> Iterator[None]:
    """Restore torch's, NumPy's and Python's generators afterwards; with a key, seed them first."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices=list(devices)):
            if key:
                seed_everything(*key)
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
