"""Checkpoints that survive a kill or a full disk at any moment."""

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch

CHECKPOINT_VERSION = 1
# Under this key a state holds named values that never change, such as teachers. Each is written to disk once.
WRITE_ONCE = "write_once"


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """`path` keeps its old content until the new content is wholly on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save_tensors(value: Any, path: Path) -> None:
    try:
        with atomic_write(path) as file:
            torch.save(value, file)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        raise OSError(f"Could not write {path}; is the disk full? Earlier files are intact. ({error})") from error


def load_tensors(path: Path) -> Any:
    """Tensors and plain values only: nothing in the file is ever executed."""
    with path.open("rb") as file:
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError, ValueError) as error:
            raise ValueError(
                f"{path} is not a readable PyTorch file of tensors: it is cut off, is something else (a saved web "
                "page?), or holds pickled objects, which are never loaded."
            ) from error


def check_version(found: object, supported: int, what: object) -> None:
    if found != supported:
        advice = " Upgrade ams-addon to open it." if isinstance(found, int) and found > supported else ""
        raise ValueError(f"{what} has format version {found}, and this release reads version {supported}.{advice}")


class Checkpoint:
    """`checkpoint.pt` in a folder, with its write-once values beside it in `frozen/`."""

    def __init__(self, folder: Path) -> None:
        self.path, self._frozen = folder / "checkpoint.pt", folder / "frozen"
        self._on_disk: set[str] = set()

    def save(self, state: dict[str, Any]) -> None:
        wanted: set[str] = set()

        def store(values: dict[str, Any]) -> list[str]:
            for name in values.keys() - self._on_disk:
                save_tensors(values[name], self._frozen / f"{name}.pt")
            wanted.update(values)
            return list(values)

        save_tensors({"version": CHECKPOINT_VERSION, **_replace_write_once(state, store)}, self.path)
        self._on_disk = wanted
        for path in self._frozen.glob("*.pt"):
            if path.stem not in wanted:
                path.unlink()

    def load(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        state = load_tensors(self.path)
        check_version(state.get("version") if isinstance(state, dict) else None, CHECKPOINT_VERSION, self.path)

        def fetch(names: list[str]) -> dict[str, Any]:
            self._on_disk.update(names)
            return {name: load_tensors(self._frozen / f"{name}.pt") for name in names}

        return _replace_write_once(state, fetch)


def _replace_write_once(state: Any, change: Callable[[Any], Any]) -> Any:
    if type(state) is not dict:  # a module's state is an OrderedDict whose attributes must survive
        return state
    return {k: change(v) if k == WRITE_ONCE else _replace_write_once(v, change) for k, v in state.items()}
