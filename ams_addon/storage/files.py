"""Writes that survive a kill or a full disk at any moment, and reads that execute nothing."""

import os
import pickle
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch

from ams_addon.contract.errors import UserError

PARTIAL_SUFFIX = ".ams-partial"
UNREADABLE = (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError, ValueError)


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """A file to write to. `path` keeps its old content until the new content is wholly on disk."""
    target = path.resolve()  # a link keeps pointing at its file
    partial = target.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch wraps a failed write
        if not isinstance(cause, OSError):
            raise
        raise OSError(f"Could not write {path}: {cause.strerror or cause}. Earlier files are intact.") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def remove_partial_files(folder: Path) -> None:
    """Delete what killed writers left in `folder`. Call it only while nobody else writes there."""
    for path in folder.glob(f".*{PARTIAL_SUFFIX}"):
        path.unlink(missing_ok=True)


def write_file(path: Path, content: str | bytes) -> None:
    """Write bytes, or text as UTF-8, atomically."""
    with atomic_write(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def save_tensors(value: Any, path: Path) -> None:
    """`torch.save`, atomically."""
    with atomic_write(path) as file:
        torch.save(value, file)


def load_tensors(path: Path) -> Any:
    """What `save_tensors` wrote, on the CPU. Only tensors and plain values load: nothing in the file is executed."""
    with path.open("rb") as file:
        check_archive(path)
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except UNREADABLE as error:
            raise UserError(f"{path} is cut off or damaged, or is not a file of ours.") from error


def check_archive(path: Path) -> None:
    """Refuse a PyTorch file whose checksums fail. `torch.load` never looks at them."""
    if not zipfile.is_zipfile(path):
        return
    try:
        with zipfile.ZipFile(path) as archive:
            has_checksums = all(member.CRC or not member.file_size for member in archive.infolist())
            damaged = has_checksums and archive.testzip() is not None
    except (zipfile.BadZipFile, zlib.error, NotImplementedError, *UNREADABLE):
        damaged = True
    if damaged:
        raise UserError(f"{path} is damaged: its checksum does not match.")


def check_version(found: object, newest: int, what: object) -> None:
    """Refuse a format version that this release cannot read. It reads every one from 1 to `newest`."""
    if not isinstance(found, int) or found < 1:
        raise UserError(f"{what} has no format version of ours, so ams-addon did not write it.")
    if found > newest:
        raise UserError(f"{what} has format version {found}, newer than {newest}. Upgrade ams-addon to open it.")
