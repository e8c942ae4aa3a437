"""Progress and time left: a bar in a terminal, a line now and then in a log."""

import datetime
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Protocol

from rich.console import Console
from rich.progress import Progress, TextColumn

from ams_addon.training import ranks

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
_SECONDS_BETWEEN_LINES = 30


def say(message: str) -> None:
    if ranks.rank() == 0:
        console.print(message)


def duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


class Update(Protocol):
    def __call__(self, done: float, total: int, phase: str = "") -> None: ...


@contextmanager
def progress(title: str) -> Iterator[Update]:
    """Each phase is timed from its first update, so that resumed work is not counted as speed."""
    columns = (TextColumn("{task.description}", markup=False), *Progress.get_default_columns()[1:])
    bar, live = Progress(*columns, console=console, transient=True), console.is_terminal and ranks.rank() == 0
    task, last_line = bar.add_task(title, total=None), time.monotonic()
    starts: dict[str, tuple[float, float]] = {}

    def update(done: float, total: int, phase: str = "") -> None:
        nonlocal last_line
        now, label = time.monotonic(), f"{title} {phase}".strip()
        if phase not in starts:
            starts[phase] = (done, now)
            bar.reset(task, completed=int(done), total=total, description=label)
        bar.update(task, completed=done)
        first, started = starts[phase]
        if not live and now - last_line > _SECONDS_BETWEEN_LINES and first < done < total:
            last_line = now
            say(f"{label}: {done / total:.0%}, {duration((now - started) * (total - done) / (done - first))} left")

    with bar if live else nullcontext():
        yield update
