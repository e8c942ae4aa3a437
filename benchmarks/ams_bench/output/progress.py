"""Progress and time left: a bar in a terminal, a line now and then in a log."""

import datetime
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, TextColumn

from ams_addon.runtime import ranks

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
_SECONDS_BETWEEN_LINES = 30


def say(message: str) -> None:
    """Print, on the first rank only."""
    if ranks.rank() == 0:
        console.print(message)


def duration(seconds: float) -> str:
    """As hours:minutes:seconds."""
    return str(datetime.timedelta(seconds=round(seconds)))


@contextmanager
def without_notices() -> Iterator[None]:
    """Silence the library's notices, for work that only repeats what the user has seen before."""
    logger = logging.getLogger("ams")
    previous = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous)


class ProgressBar:
    """A context manager. Each phase is timed from its first update, so that resumed work is not counted as speed."""

    def __init__(self, title: str) -> None:
        columns = (TextColumn("{task.description}", markup=False), *Progress.get_default_columns()[1:])
        self._title = title
        self._live = console.is_terminal and ranks.rank() == 0
        self._bar = Progress(*columns, console=console, transient=True)
        self._task = self._bar.add_task(title, total=None)
        self._last_line = time.monotonic()
        self._phase: str | None = None
        self._first_done = 0.0
        self._started = 0.0

    def __enter__(self) -> "ProgressBar":
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._bar.stop()

    def update(self, done: float, total: int, phase: str = "") -> None:
        """`done` of the phase's `total` units of work are finished."""
        now = time.monotonic()
        label = f"{self._title} {phase}".strip()
        if phase != self._phase:
            self._phase = phase
            self._first_done = done
            self._started = now
            self._bar.reset(self._task, completed=int(done), total=total, description=label)
        self._bar.update(self._task, completed=done)
        line_is_due = now - self._last_line > _SECONDS_BETWEEN_LINES
        if not self._live and line_is_due and self._first_done < done < total:
            self._last_line = now
            seconds_left = (now - self._started) * (total - done) / (done - self._first_done)
            say(f"{label}: {done / total:.0%}, {duration(seconds_left)} left")
