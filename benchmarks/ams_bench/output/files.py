"""Output goes only where it destroys nothing of the user's."""

import os
from collections.abc import Iterable
from pathlib import Path

from ams_addon.contract.errors import UserError

_OPENING_BYTES = 4096


def check_replaceable(path: Path, signature: Iterable[str]) -> None:
    """Refuse a `path` that cannot be written, or that holds something whose opening lacks a piece of `signature`."""
    folder = next(each for each in path.resolve().parents if each.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(f"{path} cannot be written: it is a folder, or its folder is read-only. Choose another --out.")
    if not path.exists():
        return
    with path.open("rb") as file:
        opening = file.read(_OPENING_BYTES)
    if opening and not all(piece.encode() in opening for piece in signature):
        raise UserError(f"{path} exists, and this command did not write it. Move it away, or choose another --out.")
