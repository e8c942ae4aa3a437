"""Picks this process's device, and joins the other processes under `torchrun`."""

import atexit
import datetime
import importlib
import os

import torch
import torch.distributed as dist

_PATIENCE = datetime.timedelta(hours=12)  # ranks can finish their shares of AutoAttack far apart


def start_device() -> torch.device:
    """This process's GPU if there is one, and else the CPU."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        # torch imports this later by itself, and its default arguments would then keep the group from being destroyed.
        importlib.import_module("torch.distributed.nn.functional")
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
        atexit.register(dist.destroy_process_group)  # its threads would otherwise abort a finished process
    return device


def device_name(device: torch.device) -> str:
    """The card's model, or "cpu"."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
