"""Progress and time left: a bar in a terminal, a line now and then in a log."""

import datetime
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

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


@contextmanager
def progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields `update(done, total)`. The first call marks the start, so resumed work is not counted as speed."""
    columns = (TextColumn("{task.description}", markup=False), *Progress.get_default_columns()[1:])
    live = console.is_terminal and ranks.rank() == 0
    first: tuple[int, float] | None = None
    last_line = time.monotonic()

    def update(done: int, total: int) -> None:
        nonlocal first, last_line
        now = time.monotonic()
        first = first or (done, now)
        bar.update(task, completed=done, total=total)
        if not live and now - last_line > _SECONDS_BETWEEN_LINES and first[0] < done < total:
            last_line = now
            say(f"{title}: {done / total:.0%}, {duration((now - first[1]) * (total - done) / (done - first[0]))} left")

    bar = Progress(*columns, console=console, transient=True)
    task = bar.add_task(title, total=None)
    if not live:
        yield update
        return
    with bar:
        yield update
