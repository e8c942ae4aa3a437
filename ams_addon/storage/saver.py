"""Writes a checkpoint after each epoch: at once, or while the next epoch trains."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ams_addon.storage.checkpoint import Checkpoint


class Saver:
    """A context manager, at whose end every write has finished. Without a `checkpoint` nothing is written."""

    def __init__(self, checkpoint: Checkpoint | None, *, in_background: bool) -> None:
        self._checkpoint = checkpoint
        self._writer = ThreadPoolExecutor(max_workers=1) if in_background else None
        self._pending: tuple[Future[None], Callable[[], None]] | None = None

    def __enter__(self) -> "Saver":
        if self._checkpoint:
            self._checkpoint.remove_leftovers()
        return self

    def __exit__(self, *_: object) -> None:
        if self._writer:
            self._writer.shutdown()
        self.wait()

    def save(self, state: Callable[[], dict[str, Any]], then: Callable[[], None]) -> None:
        """Write `state()` as it is now. `then` is called, in this thread, once that is safe."""
        self.wait()
        if self._checkpoint and self._writer:
            self._pending = (self._writer.submit(self._checkpoint.save, self._checkpoint.on_the_host(state())), then)
            return
        if self._checkpoint:
            self._checkpoint.save(state())
        then()

    def report_if_done(self) -> None:
        """`wait`, if that takes no time."""
        if self._pending and self._pending[0].done():
            self.wait()

    def wait(self) -> None:
        """Let the write in progress finish, and raise what it raised."""
        if self._pending:
            writing, then = self._pending
            self._pending = None
            writing.result()
            then()
