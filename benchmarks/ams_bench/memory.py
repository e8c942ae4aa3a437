"""Refuses early what could not be held in memory. Linux would kill the process without a word."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ams_addon.isolation import forked_randomness
from ams_addon.snapshot import total_memory


def check_array_fits(size: int, what: str) -> None:
    if size > (memory := total_memory(torch.device("cpu"))) / 2:
        raise ValueError(
            f"{what} takes {size / 2**30:.1f} GiB, more than half of this machine's {memory / 2**30:.1f}. "
            "Save the images as class folders, which are streamed."
        )


def check_training_fits(build: Callable[[], nn.Module], batch_shape: tuple[int, ...], device: torch.device) -> None:
    """A lower bound: weights, gradients and momentum, and one pass's activations in half precision."""
    kept: dict[int, Tensor] = {}
    with torch.device("meta"), forked_randomness():
        model = build()
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.setdefault(id(tensor), tensor), lambda t: t):
            model(torch.empty(batch_shape))
    activations = sum(tensor.numel() for tensor in kept.values() if tensor.grad_fn and tensor._base is None)
    needed = 12 * sum(parameter.numel() for parameter in model.parameters()) + 2 * activations
    if needed > (memory := total_memory(device)):
        raise MemoryError(
            f"Training this model at this batch size needs at least {needed / 2**30:.0f} GiB of memory, and there are "
            f"{memory / 2**30:.0f}. Use a smaller batch_size or model."
        )
