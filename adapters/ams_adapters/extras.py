"""Turns a missing optional library into the line that installs it."""

from collections.abc import Iterator
from contextlib import contextmanager


class MissingExtraError(ModuleNotFoundError):
    """An optional library is not installed. The message holds the command that installs it."""

    def __init__(self, name: str | None, extra: str) -> None:
        super().__init__(
            f'{name} is not installed. In your clone of ams-addon, run: pip install ".[{extra}]"', name=name
        )


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """A block of imports that the package's `extra` provides."""
    try:
        yield
    except MissingExtraError:
        raise
    except ModuleNotFoundError as error:
        raise MissingExtraError(error.name, extra) from None
