"""The two layers at which PyTorch is intercepted: its Python functions, and its kernels."""

from contextlib import contextmanager

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ams_addon.modules import tensors_in
from pretend.places import CPU, first_gpu_of, is_pinned, place_of, put

aten = torch.ops.aten

_ANSWERS = {
    Tensor.device: lambda place: place,
    Tensor.is_cpu: lambda place: place.type == "cpu",
    Tensor.is_cuda: lambda place: place.type == "cuda",
    Tensor.is_mps: lambda place: place.type == "mps",
}
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
# Their answers, or the shapes of their answers, depend on values.
_READING = (aten._local_scalar_dense, aten.nonzero, aten.equal, aten.allclose, aten.masked_select, aten.bincount)
_READING += (aten._unique2, aten.unique_dim, aten.unique_consecutive, aten.repeat_interleave)


class Functions(TorchFunctionMode):
    """Answers questions about devices, and turns requests for one into marks."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "__get__":
            answer = _ANSWERS.get(function.__self__)
            return answer(place_of(args[0])) if answer else function(*args)
        if name in ("to", "cpu", "cuda", "type_as") and isinstance(args[0], Tensor):
            return self._to(name, *args, **kwargs)
        if name == "pin_memory":
            pinned = args[0].clone()
            pinned.untyped_storage().pinned = True
            return pinned
        if name == "_parse_to":
            return function(*args, **kwargs)

        source = first_gpu_of((args, kwargs))
        if source and name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {source} device type tensor to numpy")
        if source and name == "tolist":
            self.gpu.wait()
        target = None if kwargs.get("device") is None else self.gpu.resolve(kwargs["device"])
        if target:
            kwargs["device"] = "cpu"
        if name in ("tensor", "as_tensor", "new_tensor"):
            return self._move(function(*args, **kwargs), target or source or CPU)
        with self._new_tensors_on(target, source):
            output = function(*args, **kwargs)
        return put(output, source) if source and name == "__deepcopy__" else output

    def _to(self, name, tensor, *args, copy=False, **kwargs):
        if name in ("cpu", "cuda"):
            index = kwargs.pop("device", args[0] if args else None)
            return self._move(tensor, self.gpu.resolve(name if index is None else index), **kwargs)
        if args and isinstance(args[0], Tensor):
            args = (place_of(args[0]), args[0].dtype, *args[1:])
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        converted = tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout or torch.preserve_format)
        return converted if device is None else self._move(converted, self.gpu.resolve(device), non_blocking)

    def _move(self, tensor, place, non_blocking=False):
        if place == place_of(tensor):
            return tensor
        with self._new_tensors_on(place, None):
            moved = torch.empty_like(tensor)
        return moved.copy_(tensor, non_blocking)

    @contextmanager
    def _new_tensors_on(self, requested, implied):
        previous = self.gpu.requested, self.gpu.implied
        self.gpu.requested, self.gpu.implied = requested, implied
        try:
            yield
        finally:
            self.gpu.requested, self.gpu.implied = previous


class Kernels(TorchDispatchMode):
    """Enforces the device's rules, and hands each of its kernels to the GPU to run or record."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            given = tensors_in((args, kwargs))
            source = first_gpu_of(given)
            kind = operation.overloadpacket
            if kind in (aten.copy_, aten._foreach_copy_):
                self._check_copy(*args, **kwargs)
            elif source and kind is not aten.set_:
                self._check(operation, args, given, source)
            place = self.gpu.requested or source or (None if given else self.gpu.implied) or CPU
            if operation.is_view or kind is aten.set_:
                return operation(*args, **kwargs)
            output = operation(*args, **kwargs) if place == CPU else self.gpu.launch(place, operation, args, kwargs)
            known = {id(tensor.untyped_storage()) for tensor in given}
            put([each for each in tensors_in(output) if id(each.untyped_storage()) not in known], place)
            return output

    def _check_copy(self, targets, sources, non_blocking=False):
        for target, source in zip(tensors_in(targets), tensors_in(sources), strict=True):
            on_host = [tensor for tensor in (target, source) if place_of(tensor) == CPU]
            is_a_number = on_host == [source] if source.ndim == 0 and place_of(target) != CPU else False
            if len(on_host) == 1 and not is_a_number:
                if not non_blocking or (self.gpu.capture and not is_pinned(on_host[0])):
                    self.gpu.wait()
                self.gpu.pageable_copies += not is_pinned(on_host[0])

    def _check(self, operation, args, given, source):
        is_indexing = operation.overloadpacket in _INDEXING
        indices = tensors_in(args[1]) if is_indexing else []
        for tensor in given:
            place = place_of(tensor)
            if place == source or (place == CPU and tensor.ndim == 0):
                continue
            if place != CPU or not any(tensor is index for index in indices):
                raise RuntimeError(f"Expected all tensors to be on the same device: {operation}, {place}, {source}")
            self.gpu.wait()  # the indices are copied over
        if operation.overloadpacket in _READING or any(index.dtype == torch.bool for index in indices):
            self.gpu.wait()
