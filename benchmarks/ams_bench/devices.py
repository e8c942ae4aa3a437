"""Picks this process's device, and joins the other processes under `torchrun`."""

import atexit
import datetime
import gc
import importlib
import threading
import time
from typing import Any

import torch
import torch.distributed as dist

from ams_addon.contract.launch import is_one_of_several_ranks
from ams_addon.runtime.hardware import default_device
from ams_bench.output.errors import end_this_rank

_PATIENCE = datetime.timedelta(hours=12)  # ranks can finish their shares of AutoAttack far apart
_A_JOBS_LIFE = datetime.timedelta(days=365)
_SECONDS_TO_REPORT = 5  # a rank that meets the same fault as the one that ended may still say so


def start_device() -> torch.device:
    """The `default_device`, as the current one, with any other ranks joined."""
    device = default_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if is_one_of_several_ranks() and not dist.is_initialized():
        # torch imports this later by itself, and its default arguments would then keep the group from being destroyed.
        importlib.import_module("torch.distributed.nn.functional")
        dist.init_process_group(backend_for(device), timeout=_PATIENCE)
        atexit.register(_Lookout().leave)  # a rank that fails ends without this
    return device


def backend_for(device: torch.device) -> str:
    """NCCL for GPUs, where torch has it. On Windows it does not."""
    return "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"


def device_name(device: torch.device) -> str:
    """The card's model, or "cpu" or "mps"."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


class _Lookout:
    """Ends this rank when another has ended without a farewell, even on another machine. NCCL would wait on.

    Each rank waits, in a thread, for the farewell of the one before it. That fails as soon as the connection breaks.
    """

    def __init__(self) -> None:
        self._group: Any = dist.new_group(backend="gloo", timeout=_PATIENCE)
        self._thread = threading.Thread(target=self._await_farewell, daemon=True)
        self._thread.start()

    def leave(self) -> None:
        """Say farewell and close the groups, whose threads would otherwise abort a finished process."""
        dist.send(torch.zeros(1), (dist.get_rank() + 1) % dist.get_world_size(), self._group)
        self._thread.join()
        gc.collect()  # NCCL waits for any graph that holds its collectives
        del self._group
        dist.destroy_process_group()

    def _await_farewell(self) -> None:
        neighbour = (dist.get_rank() - 1) % dist.get_world_size()
        try:
            farewell = dist.irecv(torch.zeros(1), neighbour, self._group)
            assert farewell is not None
            farewell.wait(_A_JOBS_LIFE)
        except RuntimeError:
            time.sleep(_SECONDS_TO_REPORT if dist.get_rank() == 0 else 0)
            end_this_rank(f"error: rank {neighbour} has ended, so rank {dist.get_rank()} stops too.")
