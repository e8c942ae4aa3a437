"""Classes are known by their names. A class without one is named by its number."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from ams_addon.contract.errors import UserError, listed


def canonical(name: str) -> str:
    """The name in composed Unicode, which macOS does not use in file names."""
    return unicodedata.normalize("NFC", name)


def numbered(count: int) -> list[str]:
    """The names of `count` classes that have only numbers."""
    return [str(number) for number in range(count)]


def are_numbers(names: Iterable[str]) -> bool:
    """Whether the names are all whole numbers."""
    return all(name.isdecimal() for name in names)


def in_order(names: Iterable[str]) -> list[str]:
    """Distinct names in the order of their labels: numbers by value, and anything else alphabetically."""
    distinct = sorted(set(map(canonical, names)))
    return sorted(distinct, key=int) if are_numbers(distinct) else distinct


def positions(names: Sequence[str], among: Sequence[str], what: str, whose: str) -> list[int]:
    """Where each of `names` stands `among` the classes. `what` and `whose` describe the two lists, for a message.

    Case, spaces and leading zeros are overlooked where that leaves no doubt.
    """
    exact = {canonical(name): position for position, name in enumerate(among)}
    loose = {_loosely(name): position for position, name in enumerate(among)}
    if len(loose) < len(among):
        loose = {}
    found = {name: exact.get(canonical(name), loose.get(_loosely(name))) for name in names}
    strangers = [name for name, position in found.items() if position is None]
    if strangers:
        raise UserError(f"{what} has other classes ({listed(strangers)}) than {whose} ({listed(among, 10)}).")
    return [position for position in map(found.get, names) if position is not None]


def _loosely(name: str) -> str:
    text = re.sub(r"[\s_]+", " ", canonical(name)).strip().casefold()
    return str(int(text)) if text.isdecimal() else text
