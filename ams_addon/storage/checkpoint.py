"""A trainer's state on disk: `checkpoint.pt`, and beside it in `frozen/` the values that are written only once."""

import copy
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ams_addon.contract.errors import UserError
from ams_addon.modules import tensors_in
from ams_addon.storage.digest import state_digest
from ams_addon.storage.files import check_version, load_tensors, remove_partial_files, save_tensors

CHECKPOINT_VERSION = 2
# Under this key a state holds named values that never change, such as teachers. Each is written to disk once.
WRITE_ONCE = "write_once"
_NAMED_BY_CONTENT = re.compile(r".+-([0-9a-f]{16})\.pt")


class Checkpoint:
    """Saves and loads one state in `folder`, and touches no file there that it did not write.

    A write-once value's file has its digest in its name, so it can neither replace another file nor be replaced.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / "checkpoint.pt"
        self._frozen = folder / "frozen"
        self._files: dict[str, str] = {}  # the file of each write-once value that is on disk
        self._last_seen = self._stamp()

    def save(self, state: dict[str, Any]) -> None:
        """Replace the saved state. A kill at any moment leaves the old one or the new one whole."""
        if self._stamp() != self._last_seen:
            raise UserError(f"Another trainer has written {self.path} meanwhile. Give each its own folder.")
        files: dict[str, str] = {}

        def store(values: dict[str, Any]) -> dict[str, str]:
            for name, value in values.items():
                files[name] = self._files.get(name) or self._write_once(name, value)
            return {name: files[name] for name in values}

        save_tensors({"version": CHECKPOINT_VERSION, **_replace_write_once(state, store)}, self.path)
        self._last_seen = self._stamp()
        for name in self._files.keys() - files.keys():
            (self._frozen / self._files[name]).unlink(missing_ok=True)
        self._files = files

    def on_the_host(self, state: dict[str, Any]) -> dict[str, Any]:
        """A copy of `state` on the CPU, for another thread to `save`. What is on disk already is only named."""

        def unwritten(values: dict[str, Any]) -> dict[str, Any]:
            return {name: None if name in self._files else value for name, value in values.items()}

        state = _replace_write_once(state, unwritten)
        return copy.deepcopy(state, {id(tensor): tensor.detach().to("cpu", copy=True) for tensor in tensors_in(state)})

    def load(self) -> dict[str, Any] | None:
        """The saved state, or None if there is none. A damaged or foreign file is refused."""
        if not self.path.exists():
            return None
        state = load_tensors(self.path)
        if not isinstance(state, dict) or not {"history", "parts"} <= state.keys():
            raise UserError(f"{self.path} is not a checkpoint of ours, and is left alone. Choose another folder.")
        check_version(state.get("version"), CHECKPOINT_VERSION, self.path)
        return _replace_write_once(state, self._read_once)

    def remove_leftovers(self) -> None:
        """Delete the half-written files that a kill left behind."""
        remove_partial_files(self.path.parent)
        remove_partial_files(self._frozen)

    def _write_once(self, name: str, value: Any) -> str:
        file = f"{name}-{state_digest(value)}.pt"
        save_tensors(value, self._frozen / file)
        return file

    def _read_once(self, files: dict[str, str] | list[str]) -> dict[str, Any]:
        if isinstance(files, list):  # version 1 had no digests in the names
            files = {name: f"{name}.pt" for name in files}
        self._files |= files
        return {name: self._read_verified(self._frozen / file) for name, file in files.items()}

    def _read_verified(self, path: Path) -> Any:
        if not path.exists():
            raise UserError(f"{self.path} needs {path}, which is gone. Put it back, or start anew in another folder.")
        value = load_tensors(path)
        named = _NAMED_BY_CONTENT.fullmatch(path.name)
        if named and state_digest(value) != named[1]:
            raise UserError(f"{path} is damaged or was replaced: its checksum does not match.")
        return value

    def _stamp(self) -> tuple[int, int] | None:
        if not self.path.exists():
            return None
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns


def copy_of(state: dict[str, Any]) -> dict[str, Any]:
    """A state that training will not change. Its write-once values, which never do, are shared."""
    shared: dict[int, Any] = {}
    _replace_write_once(state, lambda values: shared.update({id(value): value for value in values.values()}))
    return copy.deepcopy(state, shared)


def _replace_write_once(state: Any, change: Callable[[Any], Any]) -> Any:
    if type(state) is not dict:  # a module's state is an OrderedDict whose attributes must survive
        return state
    return {
        key: change(value) if key == WRITE_ONCE else _replace_write_once(value, change) for key, value in state.items()
    }
