"""Where a tensor pretends to be. The mark is on its storage, so views share it."""

import torch

from ams_addon.modules import tensors_in

CPU = torch.device("cpu")


def place_of(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return getattr(tensor.untyped_storage(), "place", CPU)


def is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "pinned", False)


def put(value, place):
    for tensor in tensors_in(value):
        tensor.untyped_storage().place = place
    return value


def first_gpu_of(value):
    return next((place for place in map(place_of, tensors_in(value)) if place != CPU), None)
