"""The one exception for a mistake that the user can mend."""

import difflib
from collections.abc import Iterable

_CHOICES_LISTED = 12


class UserError(ValueError):
    """Bad input. The message names the cause and the cure, so the `ams` command prints it without a traceback."""


def unknown(kind: str, name: object, choices: Iterable[str]) -> UserError:
    """The error for a mistyped `name`, which suggests the nearest of `choices`."""
    options = list(choices)
    nearest = difflib.get_close_matches(str(name), options, n=1, cutoff=0.5)
    if nearest:
        return UserError(f"Unknown {kind} {name!r}. Did you mean {nearest[0]!r}?")
    return UserError(f"Unknown {kind} {name!r}. Choose from: {listed(options, _CHOICES_LISTED)}")


def listed(items: Iterable[object], most: int = 5) -> str:
    """The first few items, for a message: "a, b, c, ..."."""
    words = [str(item) for item in items]
    return ", ".join(words if len(words) <= most else [*words[:most], "..."])


def first_line(error: BaseException) -> str:
    """Another library's exception as one line, to quote in a message."""
    message = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {message}"
