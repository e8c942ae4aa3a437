"""Replays a function of a batch as one CUDA graph."""

import logging
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from ams_addon.contract.errors import first_line

logger = logging.getLogger("ams")
Output = TypeVar("Output")

# Eager steps before a capture. They compile, tune cuDNN and verify new teachers, and each trains on its own batch.
WARM_UP_STEPS = 3


class CudaRecorder:
    """The CUDA calls behind `GraphedFunction`."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()

    def warm_up(self, work: Callable[[], Output]) -> Output:
        """Run `work` eagerly on the stream that the capture will use."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = work()
        torch.cuda.current_stream().wait_stream(self._stream)
        return output

    @contextmanager
    def host_waits(self) -> Iterator[list[str]]:
        """A list that, after the block, holds each place in it that waited for the GPU. Any would fail a capture."""
        places: list[str] = []
        previous = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield places
            finally:
                torch.cuda.set_sync_debug_mode(previous)
        waits = (entry for entry in caught if "called a synchronizing" in str(entry.message))
        places += [f"{entry.filename}:{entry.lineno}" for entry in waits]

    def capture(self, work: Callable[[], Output]) -> tuple[Output, Callable[[], None]]:
        """Record `work` without running it. Returns its output, and the function that fills that output in."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            output = work()
        return output, graph.replay


@dataclass
class _Capture(Generic[Output]):
    batch: Any
    output: Output
    replay: Callable[[], None]


class GraphedFunction(Generic[Output]):
    """Calls `compute(batch)`, from a captured graph whenever the `Batch` has the captured shapes and signature."""

    def __init__(self, compute: Callable[[Any], Output], recorder: CudaRecorder) -> None:
        self._compute = compute
        self._recorder = recorder
        self._key: Hashable = None
        self._capture: _Capture[Output] | None = None
        self._eager_steps = 0
        self.captures = 0
        self.failed = False

    def __call__(self, batch: Any, signature: Hashable) -> Output:
        """`compute(batch)`. A change of `signature` causes a new capture. The next call overwrites the output."""
        if self.failed:
            return self._compute(batch)
        key = (signature, tuple(batch.extras), tuple(tensor.shape for tensor in batch.tensors()))
        if key != self._key:
            self._key = key
            self._capture = None
            self._eager_steps = 0
        if self._eager_steps < WARM_UP_STEPS:
            return self._warm_up(batch)
        if self._capture is None:
            static = batch.map(torch.clone)
            try:
                output, replay = self._recorder.capture(lambda: self._compute(static))
            except RuntimeError as error:
                self._give_up(first_line(error))
                return self._compute(batch)
            self._capture = _Capture(static, output, replay)
            self.captures += 1
        for static_tensor, fresh in zip(self._capture.batch.tensors(), batch.tensors(), strict=True):
            static_tensor.copy_(fresh)
        self._capture.replay()
        return self._capture.output

    def _warm_up(self, batch: Any) -> Output:
        self._eager_steps += 1
        if self._eager_steps < WARM_UP_STEPS:
            return self._recorder.warm_up(lambda: self._compute(batch))
        with self._recorder.host_waits() as places:
            output = self._recorder.warm_up(lambda: self._compute(batch))
        if places:
            self._give_up(f"{places[0]} waits for the GPU.")
        return output

    def _give_up(self, reason: str) -> None:
        logger.warning("Running without a CUDA graph: %s", reason)
        self.failed = True
