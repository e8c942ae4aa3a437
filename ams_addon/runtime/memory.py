"""Refuses early what could not be held in memory. Linux would kill the process without a word."""

import math
import os

import torch

from ams_addon.contract.errors import UserError


def total_memory(device: torch.device) -> float:
    """In bytes; infinite where the system does not say."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return math.inf


def check_fits(what: str, size: float, device: torch.device, cure: str) -> None:
    """Refuse `what`, which needs `size` bytes on `device`."""
    available = total_memory(device)
    if size > available:
        needed = f"{size / 2**30:.1f} GiB of memory"
        raise UserError(f"{what} would need at least {needed}, and there are {available / 2**30:.1f}. {cure}")
