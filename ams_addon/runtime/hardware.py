"""Which device to use, and what it can do."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ams_addon.contract.errors import UserError
from ams_addon.contract.launch import is_one_of_several_ranks


def default_device() -> torch.device:
    """The one that `$AMS_DEVICE` names; or else this rank's CUDA GPU, Apple's GPU or the CPU, in that order."""
    is_alone = not is_one_of_several_ranks()
    found = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() and is_alone else "cpu"
    name = os.environ.get("AMS_DEVICE", "").strip().lower() or found
    kind, _, number = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or not (number or "0").isdecimal():
        raise UserError(f"AMS_DEVICE must be cpu, cuda, cuda:N or mps, not {name!r}.")
    if kind == "mps" and not (torch.backends.mps.is_available() and is_alone):
        raise UserError("AMS_DEVICE is mps, which needs Apple's GPU and a single process.")
    if kind != "cuda":
        return torch.device(kind)
    if number and not is_alone:
        raise UserError(f"AMS_DEVICE would put every rank on {name}. Choose their GPUs with CUDA_VISIBLE_DEVICES.")
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= torch.cuda.device_count():
        raise UserError(f"This process needs cuda:{index}, and {torch.cuda.device_count()} GPU(s) are visible.")
    return torch.device("cuda", index)


def half_precision(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that `device` has instructions for. Without those it is slower than float32."""
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        return torch.bfloat16 if generation >= 8 else torch.float16 if generation == 7 else None
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else None


def has_fast_bf16(device: torch.device) -> bool:
    """Whether `device` has bf16 instructions."""
    return half_precision(device) is torch.bfloat16


def may_use_tf32(device: torch.device) -> bool:
    """Whether float32 convolutions and products may round their inputs to ten bits, as they do by default."""
    return device.type == "cuda" and has_fast_bf16(device)


def synchronize(device: torch.device) -> None:
    """Wait for all that is queued on `device`."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


@contextmanager
def full_float32() -> Iterator[None]:
    """A block in which float32 is not quietly computed as TF32 or bf16."""
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    switches += [backends.mkldnn.matmul, backends.mkldnn.conv]
    previous = [switch.fp32_precision for switch in switches]
    try:
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield
    finally:
        for switch, value in zip(switches, previous, strict=True):
            switch.fp32_precision = value
