"""Replays a step's `compute` phase as one CUDA graph."""

import logging
import warnings
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import torch

from ams_addon.training.batches import Batch

logger = logging.getLogger("ams")
Output = TypeVar("Output")

# Eager steps before a capture. They compile, tune cuDNN and prove new teachers, and each trains on its own batch.
WARM_UP_STEPS = 3


class CudaRecorder:
    """The CUDA calls behind `Replayed`."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()

    def rehearse(self, work: Callable[[], Output], watch: bool) -> tuple[Output, str | None]:
        """Run eagerly on the capture's stream. With `watch`, also say why a capture would fail."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), warnings.catch_warnings(record=watch) as caught:
            previous = torch.cuda.get_sync_debug_mode()
            if watch:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn")
            try:
                output = work()
            finally:
                if watch:
                    torch.cuda.set_sync_debug_mode(previous)
        torch.cuda.current_stream().wait_stream(self._stream)
        waits = [entry for entry in caught or () if "called a synchronizing" in str(entry.message)]
        return output, f"{waits[0].filename}:{waits[0].lineno} waits for the GPU." if waits else None

    def record(self, work: Callable[[], Output]) -> tuple[Output, Callable[[], None]]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            output = work()
        return output, graph.replay


class Replayed(Generic[Output]):
    """Calls `compute`, from a recording whenever the batch has the recorded shapes and signature."""

    def __init__(self, compute: Callable[[Batch], Output], recorder: CudaRecorder) -> None:
        self._compute, self._recorder = compute, recorder
        self._key: Hashable = None
        self._recording: tuple[Batch, Output, Callable[[], None]] | None = None
        self._eager_steps = self.captures = 0
        self.failed = False

    def __call__(self, batch: Batch, signature: Hashable) -> Output:
        if self.failed:
            return self._compute(batch)
        key = (signature, tuple(batch.extras), tuple(tensor.shape for tensor in batch.tensors()))
        if key != self._key:
            self._key, self._recording, self._eager_steps = key, None, 0
        if self._eager_steps < WARM_UP_STEPS:
            self._eager_steps += 1
            output, fault = self._recorder.rehearse(lambda: self._compute(batch), self._eager_steps == WARM_UP_STEPS)
            if fault:
                self._give_up(fault)
            return output
        if self._recording is None:
            inputs = batch.map(torch.clone)
            try:
                self._recording = (inputs, *self._recorder.record(lambda: self._compute(inputs)))
            except RuntimeError as error:
                self._give_up(str(error).partition("\n")[0])
                return self._compute(batch)
            self.captures += 1
        inputs, output, replay = self._recording
        for recorded, fresh in zip(inputs.tensors(), batch.tensors(), strict=True):
            recorded.copy_(fresh)
        replay()
        return output

    def _give_up(self, reason: str) -> None:
        logger.warning("Running without a CUDA graph: %s", reason)
        self.failed = True
