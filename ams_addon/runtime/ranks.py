"""The few collectives that training needs. In a single process each does nothing."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def world_size() -> int:
    """The number of processes."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    """This process's number, from 0."""
    return dist.get_rank() if world_size() > 1 else 0


def can_be_captured() -> bool:
    """Whether a CUDA graph may hold the collectives on tensors. Only NCCL's run without the host."""
    return world_size() == 1 or "nccl" in dist.get_backend()


def total(tensor: Tensor) -> Tensor:
    """The sum of `tensor` over the ranks."""
    if world_size() > 1:
        tensor = tensor.clone()
        dist.all_reduce(tensor)
    return tensor


def average_in_place(tensors: Sequence[Tensor]) -> None:
    """Average each tensor over the ranks, all in one message."""
    if world_size() == 1 or not tensors:
        return
    flat = total(torch.cat([tensor.reshape(-1) for tensor in tensors])) / world_size()
    pieces = flat.split([tensor.numel() for tensor in tensors])
    for tensor, piece in zip(tensors, pieces, strict=True):
        tensor.copy_(piece.view(tensor.shape))


def broadcast_from_first(tensors: Sequence[Tensor]) -> None:
    """Give every rank the values that rank 0 holds, in place."""
    if world_size() == 1:
        return
    for tensor in tensors:
        dense = tensor.detach().contiguous()
        if dist.get_backend() == "nccl" and not dense.is_cuda:  # as an offloaded teacher's are not
            dense = dense.cuda()
        dist.broadcast(dense, src=0)
        tensor.detach().copy_(dense)


def concatenate(tensor: Tensor) -> Tensor:
    """Every rank's equally shaped tensor, joined along the first axis in rank order."""
    if world_size() == 1:
        return tensor
    pieces = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for _ in range(world_size())]
    dist.all_gather(pieces, tensor.contiguous())
    return torch.cat(pieces)


def concatenate_with_gradient(tensor: Tensor) -> Tensor:
    """`concatenate`, through which each rank's gradient flows back to the rank that gave the rows."""
    if world_size() == 1:
        return tensor
    collectives: Any = importlib.import_module("torch.distributed._functional_collectives")
    # torch renamed its differentiable all-gather after 2.11.
    all_gather = getattr(collectives, "all_gather_single", None) or collectives.all_gather_tensor_autograd
    return all_gather(tensor.contiguous(), 0, dist.group.WORLD)


def gather_objects(value: Any) -> list[Any]:
    """Every rank's picklable value, in rank order."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def barrier() -> None:
    """Wait until every rank has come this far."""
    gather_objects(None)
