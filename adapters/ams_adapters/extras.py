"""Turns a missing optional library into the line that installs it."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if "pip install" in str(error):
            raise
        message = f'{error.name} is not installed. In your clone of ams-addon, run: pip install ".[{extra}]"'
        raise ModuleNotFoundError(message, name=error.name) from None
