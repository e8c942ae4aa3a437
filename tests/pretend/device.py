"""The pretend GPU's state, and its stand-ins for `torch.cuda` and `torch.mps`."""

import os
import sys
import warnings
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from ams_addon.modules import tensors_in
from pretend.graphs import Graph
from pretend.modes import Functions, Kernels
from pretend.places import CPU

CARDS = {"H100": (9, 0), "T4": (7, 5), "P4": (6, 1), "mps": None}


class PretendGPU:
    """A context manager. There are two CUDA devices, of which `cuda:0` is current; or for "mps", Apple's one.

    `waits` counts by line each time that the host would wait, `kernels` the launches, and `replays` those of graphs.
    With `tf32`, convolutions round their inputs wherever PyTorch's settings allow it. A failed capture leaves behind
    what it does in torch 2.11.
    """

    def __init__(self, card="H100", tf32=False):
        self.kind = "mps" if card == "mps" else "cuda"
        self.waits = Counter()
        self.kernels = self.replays = self.pageable_copies = 0
        self.graphs = weakref.WeakSet()
        self.capture = self.requested = self.implied = self.stream = None
        self.unfinished_pools = set()
        self._card = card
        self._tf32 = tf32
        self._current = 0
        self._generators = [torch.Generator().manual_seed(index) for index in range(2)]
        self._generator_is_stuck = False
        self._sync_debug_mode = 0

    def __enter__(self):
        with ExitStack() as stack:
            stack.enter_context(mock.patch.dict(os.environ, AMS_DEVICE=""))
            for owner, replacements in self._stand_ins():
                stack.enter_context(mock.patch.multiple(owner, create=True, **replacements))
            stack.enter_context(Functions(self))
            stack.enter_context(Kernels(self))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def resolve(self, device):
        device = torch.device(self.kind, device) if isinstance(device, int) else torch.device(device)
        if device.type in ("cpu", "meta"):
            return CPU
        assert device.type == self.kind, f"There is no {device}."
        return torch.device(self.kind, self._current if device.index is None else device.index)

    def wait(self):
        if self.capture:
            self.capture.is_invalid = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        frame, depth = sys._getframe(), 1
        while frame.f_globals["__name__"].partition(".")[0] in ("torch", "pretend"):
            frame, depth = frame.f_back, depth + 1
        self.waits[f"{frame.f_globals['__name__']}:{frame.f_lineno}"] += 1
        if self._sync_debug_mode:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=depth)

    def launch(self, place, operation, args, kwargs):
        self.kernels += 1
        if self.capture and place == self.stream.device:  # another device's kernels just run
            return self.capture.record(place, operation, args, kwargs)
        return self.run(place, operation, args, kwargs)

    def run(self, place, operation, args, kwargs):
        if self._rounds(operation, args):
            args = (*(each.view(torch.int32).bitwise_and(-(2**13)).view(torch.float32) for each in args[:2]), *args[2:])
        if torch.Tag.nondeterministic_seeded in operation.tags and kwargs.get("generator") is None:
            with self._drawing_on(place):
                output = operation(*args, **kwargs)
        else:
            output = operation(*args, **kwargs)
        for work in tree_leaves(output) if operation.namespace == "c10d" else ():
            if isinstance(work, torch.ScriptObject):
                dist.Work.unbox(work).wait()
        if self.kind == "mps" and any(each.dtype == torch.float64 for each in tensors_in(output)):
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return output

    def _rounds(self, operation, args):
        is_convolution = operation is torch.ops.aten.convolution.default and args[0].dtype == torch.float32
        return self._tf32 and is_convolution and torch.backends.cudnn.conv.fp32_precision != "ieee"

    @contextmanager
    def _drawing_on(self, place):
        if self._generator_is_stuck and not self.capture:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        host, own = torch.default_generator, self._generators[place.index]
        host_state = host.get_state()
        host.set_state(own.get_state())
        try:
            yield
        finally:
            own.set_state(host.get_state())
            host.set_state(host_state)

    def _stand_ins(self):
        def as_cpu(function, position=0):
            def call(*args, **kwargs):
                if "device_type" in kwargs:
                    return function(*args, **kwargs | {"device_type": "cpu"})
                return function(*args[:position], "cpu", *args[position + 1 :], **kwargs)

            return call

        def backward(*args, run=torch.autograd._engine_run_backward, **kwargs):
            with Functions(self):  # hooks and custom functions are Python too
                return run(*args, **kwargs)

        def grouped(lists, indices, group=torch._C._group_tensors_by_device_and_dtype):
            return {(value[0][0][0].device, dtype): value for (_, dtype), value in group(lists, indices).items()}

        random = {
            "manual_seed": lambda seed: self._generators[self._current].manual_seed(seed + 1),
            "get_rng_state": self._get_rng_state,
            "set_rng_state": lambda state, device=None: self._generator(device).set_state(state),
            "synchronize": lambda device=None: self.wait(),
        }
        yield torch.autocast, {"__init__": as_cpu(torch.autocast.__init__, position=1)}
        yield torch, {"is_autocast_enabled": as_cpu(torch.is_autocast_enabled)}
        yield torch.autograd, {"_engine_run_backward": backward}
        yield torch._C, {"_group_tensors_by_device_and_dtype": grouped, "_cuda_endAllocateToPool": self._end_pool}
        if self.kind == "mps":
            yield torch.backends.mps, {"is_available": lambda: True}
            yield torch.mps, random
        else:
            yield torch.cuda, random | self._cuda()
            yield torch.cuda.random, {"manual_seed": random["manual_seed"]}
            yield torch.backends.cudnn, {"version": lambda: 0}

    def _cuda(self):
        def stream(device=None):
            return SimpleNamespace(
                device=self.resolve("cuda" if device is None else device), wait_stream=lambda _: None
            )

        return {
            "is_available": lambda: True,
            "is_initialized": lambda: True,
            "device_count": lambda: len(self._generators),
            "current_device": lambda: self._current,
            "set_device": lambda device: setattr(self, "_current", self.resolve(device).index),
            "device": lambda device: self._setting("_current", self.resolve(device).index),
            "get_device_capability": lambda *_: CARDS[self._card],
            "get_device_name": lambda *_: f"pretend {self._card}",
            "get_device_properties": lambda *_: SimpleNamespace(name=f"pretend {self._card}", total_memory=2**36),
            **dict.fromkeys(["memory_allocated", "max_memory_allocated", "reset_peak_memory_stats"], lambda *_: 0),
            "manual_seed_all": lambda seed: [each.manual_seed(seed + 1) for each in self._generators],
            "get_sync_debug_mode": lambda: self._sync_debug_mode,
            "set_sync_debug_mode": partial(setattr, self, "_sync_debug_mode"),
            "Stream": stream,
            "current_stream": stream,
            "stream": partial(self._setting, "stream"),
            "CUDAGraph": partial(Graph, self),
            "graph": partial(self._capturing, stream),
            "graph_pool_handle": object,
            "is_current_stream_capturing": lambda: self.capture is not None,
        }

    def _generator(self, device):
        return self._generators[self.resolve(self.kind if device is None else device).index]

    def _get_rng_state(self, device=None):
        with _disable_current_modes():
            return self._generator(device).get_state()

    def _end_pool(self, index, pool):
        if pool not in self.unfinished_pools:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.unfinished_pools.remove(pool)

    @contextmanager
    def _setting(self, name, value):
        previous = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, previous)

    @contextmanager
    def _capturing(self, new_stream, graph, pool=None, stream=None, capture_error_mode="global"):
        assert not self.unfinished_pools, "captures_underway.empty() INTERNAL ASSERT FAILED"
        previous_stream = self.stream
        self.stream, self.capture, self._generator_is_stuck = stream or new_stream(), graph, True
        self.unfinished_pools.add(pool)
        states = [self._get_rng_state(index) for index in range(len(self._generators))]
        try:
            yield
        finally:
            self.capture = None
            graph.undo()
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)
            if graph.is_invalid:
                raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
            self.stream, self._generator_is_stuck = previous_stream, False
            self.unfinished_pools.remove(pool)
