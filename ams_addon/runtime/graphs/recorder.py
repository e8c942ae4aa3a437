"""The CUDA calls that record a graph, and that clear up after a recording has failed."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from ams_addon.isolation import host_random_state

_FAILED_GRAPHS: list[torch.cuda.CUDAGraph] = []  # up to torch 2.11 the allocators keep pointers to these


class CudaRecorder:
    """Records graphs on `device`, which must be the current one. They share memory, so replay one at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def start_afresh(self) -> None:
        """All graphs so far have been dropped, and their memory with them."""
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up[Output](self, work: Callable[[], Output]) -> Output:
        """Run `work` eagerly on the stream that the capture will use."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            output = work()
        current.wait_stream(self._stream)
        return output

    @contextmanager
    def obstacles(self) -> Iterator[list[str]]:
        """A list that, after the block, says what it did that a graph cannot."""
        found: list[str] = []
        random_state = host_random_state()
        previous = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield found
            finally:
                torch.cuda.set_sync_debug_mode(previous)
        waits = (entry for entry in caught if "called a synchronizing" in str(entry.message))
        found += [f"{entry.filename}:{entry.lineno} waits for the GPU." for entry in waits]
        if host_random_state() != random_state:
            found.append("random numbers are drawn on the CPU, and a graph would repeat them.")

    def capture[Output](self, work: Callable[[], Output]) -> tuple[Output, Callable[[], None]]:
        """Record `work` without running it. Returns its output, and the function that fills that output in."""
        graph = torch.cuda.CUDAGraph()
        try:
            with (
                _without_garbage_collection(),
                torch.cuda.stream(self._stream),  # the next one forgets to switch back after a failure
                torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
            ):
                output = work()
        except Exception:
            _FAILED_GRAPHS.append(graph)
            self._leave_capture_state()
            raise
        return output, graph.replay

    def _leave_capture_state(self) -> None:
        """Up to torch 2.11, the allocator and the random generator believe that a failed capture goes on."""
        with suppress(RuntimeError):  # it had stopped
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
        with _without_garbage_collection(), torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            torch.zeros(1, device=self._device)  # the end of any sound capture resets the generator


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Collecting some other graph during a capture is a CUDA error."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
