"""The few collectives that training needs. In a single process each does nothing."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def total(tensor: Tensor) -> Tensor:
    if world_size() > 1:
        tensor = tensor.clone()
        dist.all_reduce(tensor)
    return tensor


def average_in_place(tensors: Sequence[Tensor]) -> None:
    """Average across ranks in one message."""
    if world_size() > 1 and tensors:
        flat = total(torch.cat([tensor.reshape(-1) for tensor in tensors])) / world_size()
        for tensor, piece in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(piece.view(tensor.shape))


def adopt_first_ranks(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors if world_size() > 1 else ():
        dense = tensor.detach().contiguous()
        dist.broadcast(dense, src=0)
        tensor.detach().copy_(dense)


def concatenate(tensor: Tensor) -> Tensor:
    """Every rank's equally shaped tensor, in rank order."""
    if world_size() == 1:
        return tensor
    pieces = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for _ in range(world_size())]
    dist.all_gather(pieces, tensor.contiguous())
    return torch.cat(pieces)


class _Concatenate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return concatenate(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return total(gradient.contiguous()).chunk(world_size())[rank()]


def concatenate_with_gradient(tensor: Tensor) -> Tensor:
    return _Concatenate.apply(tensor) if world_size() > 1 else tensor


def gather_objects(value: Any) -> list[Any]:
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values
