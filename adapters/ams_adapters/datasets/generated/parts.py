"""A generated set that comes in several files."""

import glob
import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ams_adapters.datasets.folders import class_folders
from ams_addon.contract.errors import UserError

logger = logging.getLogger("ams")

_PART_NUMBER = re.compile(r"(?<=part)[-_]?\d+", re.IGNORECASE)


def find_parts(given: str | Path | Sequence[str | Path]) -> list[Path]:
    """The files or class trees that a path, a pattern or a list of paths stands for."""
    parts = _parts_at(Path(given)) if isinstance(given, str | Path) else list(map(Path, given))
    missing = next((part for part in parts if not part.exists()), None if parts else given)
    if missing is not None:
        raise UserError(f"There are no generated images at {missing}.")
    if len({part.resolve() for part in parts}) < len(parts):
        raise UserError("A part of the generated images is listed twice.")
    if len(parts) > 1 and any(part.is_dir() for part in parts):
        raise UserError("Parts of the generated images must be .npz or .bin files, not folders.")
    return parts


class JoinedArrays:
    """Arrays of one kind of row, read as if they were concatenated. An array of row numbers indexes it."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._arrays = arrays
        self._starts = np.cumsum([0, *map(len, arrays)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        first = self._arrays[0]
        gathered = np.empty((len(rows), *first.shape[1:]), first.dtype)
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        for owner in np.unique(owners):
            gathered[owners == owner] = self._arrays[owner][rows[owners == owner] - self._starts[owner]]
        return gathered


def _parts_at(path: Path) -> list[Path]:
    if not path.exists():
        return _matches(str(path))
    if path.is_dir():
        archives = [] if class_folders(path) else _matches(str(Path(glob.escape(str(path)), "*.npz")))
        return archives or [path]
    pattern = path.with_name(_PART_NUMBER.sub("*", path.name))
    count = len(_matches(str(pattern)))
    if pattern != path and count > 1:
        logger.warning("%s is one of %d parts, and only it is used. For all of them, give %s", path, count, pattern)
    return [path]


def _matches(pattern: str) -> list[Path]:
    """Part 2 comes before part 10."""

    def by_numbers(name: str) -> list[str | int]:
        return [int(piece) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", name)]

    return [Path(name) for name in sorted(glob.glob(pattern), key=by_numbers)]  # noqa: PTH207, as it may be absolute
