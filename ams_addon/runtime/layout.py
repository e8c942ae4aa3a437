"""Lends a live model the channels-last layout, and hands it back as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


def is_channels_last(model: nn.Module) -> bool:
    """Whether all the convolutions' weights have that layout."""
    weights = (parameter for parameter in model.parameters() if parameter.ndim == 4)
    return all(weight.is_contiguous(memory_format=torch.channels_last) for weight in weights)


class ChannelsLastWeights:
    """Keeps a channels-last home for each of a model's convolution weights. A recorded CUDA graph relies on those."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._homes = {
            parameter: torch.empty_like(parameter, memory_format=torch.channels_last)
            for parameter in model.parameters()
            if parameter.ndim == 4
        }

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Move the weights in for the length of the block, and then back into the memory that they came from."""
        originals = {parameter: parameter.data for parameter in self._homes}
        self._move_into(self._homes)
        try:
            yield
        finally:
            self._move_into(originals)

    def _move_into(self, homes: dict[nn.Parameter, Tensor]) -> None:
        for parameter, home in homes.items():
            parameter.data = home.copy_(parameter.data)
            if parameter.grad is not None:
                parameter.grad = torch.empty_like(home).copy_(parameter.grad)
            slots = self._optimizer.state.get(parameter, {})
            for name, slot in slots.items():  # fused optimisers need their state laid out like the weights
                if isinstance(slot, Tensor) and slot.shape == home.shape:
                    slots[name] = torch.empty_like(home, dtype=slot.dtype).copy_(slot)
