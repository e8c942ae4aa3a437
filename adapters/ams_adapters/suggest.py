"""The error for a mistyped name."""

import difflib
from collections.abc import Iterable


def unknown(kind: str, name: object, choices: Iterable[str]) -> ValueError:
    options = list(choices)
    if nearest := difflib.get_close_matches(str(name), options, n=1, cutoff=0.5):
        return ValueError(f"Unknown {kind} {name!r}. Did you mean {nearest[0]!r}?")
    more = ", ..." if len(options) > 12 else ""
    return ValueError(f"Unknown {kind} {name!r}. Choose from: {', '.join(options[:12])}{more}")
