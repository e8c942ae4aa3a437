"""Graphs that behave as CUDA's: a capture runs nothing, and a replay runs no Python and reads fixed memory."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ams_addon.modules import tensors_in


class Graph:
    def __init__(self, gpu):
        self._gpu = gpu
        self._tape = []
        self._before = {}  # each storage that the capture touched, with its earlier content if it had any
        self.is_invalid = False
        gpu.graphs.add(self)

    def __del__(self):
        if self._gpu.capture not in (None, self):
            self._gpu.capture.is_invalid = True

    def record(self, place, operation, args, kwargs):
        """The kernel does run, for the shapes of its outputs. `undo` takes that back."""
        for tensor in tensors_in((args, kwargs)):
            storage = tensor.untyped_storage()
            if id(storage) not in self._before:
                self._before[id(storage)] = (storage, storage.clone())
        output = self._gpu.run(place, operation, args, kwargs)
        for tensor in tensors_in(output):
            self._before.setdefault(id(tensor.untyped_storage()), (tensor.untyped_storage(), None))
        if torch.Tag.inplace_view not in operation.tags:
            self._tape.append((place, operation, *tree_map_only(Tensor, _address, (args, kwargs, output))))
        return output

    def undo(self):
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            for storage, content in self._before.values():
                if content is not None:
                    storage.copy_(content)
            for *_, output in self._tape:
                for tensor in tensors_in(output):
                    if tensor.is_floating_point() and self._before[id(tensor.untyped_storage())][1] is None:
                        tensor.fill_(torch.nan)
        self._before = {}

    def replay(self):
        self._gpu.replays += 1
        plainly = torch.autocast("cpu", enabled=False)
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad(), plainly:
            for place, operation, args, kwargs, recorded in self._tape:
                output = self._gpu.run(place, operation, args, kwargs)
                for old, new in zip(tree_leaves(recorded), tree_leaves(output), strict=True):
                    if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def _address(tensor):
    """It goes on pointing at this memory, whatever becomes of `tensor`."""
    return torch.empty(0, dtype=tensor.dtype).set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )
