"""An `.npz` data set: which arrays are what, and which classes their labels stand for."""

import logging
import math
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np

from ams_adapters.datasets.arrays import are_signals, check_array_fits, make_pool
from ams_adapters.datasets.classes import canonical, in_order, positions
from ams_adapters.datasets.dataset import Dataset, Reading, split_named
from ams_addon.contract.errors import UserError, listed
from ams_addon.contract.labels import class_indices

logger = logging.getLogger("ams")

_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip file's member: the lengths of its name and of its extra field
_KINDS = {"x": "x|images?|imgs?|data|features|inputs?", "y": "y|labels?|targets?"}
_CLASS_NAME_KEYS = ("classes", "class_names", "classnames", "label_names", "target_names")


def load_npz(path: Path, reading: Reading) -> Dataset:
    """The arrays x_train, y_train, x_test and y_test, under any of their usual names, and optionally `classes`."""
    arrays = read_npz(path)
    keys = _keys_by_role(path, arrays)
    train_split = "train" if ("x", "train") in keys else ""
    test_split = "test" if ("x", "test") in keys else "val"
    splits = [split for split in (train_split, test_split) if ("x", split) in keys]
    if not splits or (test_split in splits and ("y", test_split) not in keys):
        raise UserError(f"{path} holds {listed(arrays, 8) or 'nothing'}. Expected x_train, y_train, x_test, y_test.")
    names_key = next((key for key in arrays if key.lower() in _CLASS_NAME_KEYS), None)
    used = {names_key, *(key for (_, split), key in keys.items() if split in splits)}
    unused = [f"{key} {array.shape}" for key, array in arrays.items() if key not in used]
    if unused:
        logger.warning("%s: %d array(s) are not used: %s.", path, len(unused), listed(unused))

    label_keys = {split: keys["y", split] for split in splits if ("y", split) in keys}
    names = None if names_key is None else _as_text(arrays[names_key])
    classes, labels = _read_labels({key: arrays[key] for key in label_keys.values()}, names)
    pools = {}
    for split in splits:
        key = keys["x", split]
        pools[split] = make_pool(arrays[key], labels.get(label_keys.get(split, "")), key, reading)
    if len({pool.image_shape for pool in pools.values()}) > 1:
        shapes = " but ".join(f"{keys['x', split]} is shaped {arrays[keys['x', split]].shape}" for split in splits)
        raise UserError(f"{path}: {shapes}.")
    return Dataset(pools.get(train_split), pools.get(test_split), classes, unsplit=splits == [""])


def holds_signals(path: Path) -> bool:
    """Whether the inputs in an `.npz` are plainly not images. Only the arrays' headers are read."""
    with suppress(UserError, OSError, ValueError), readable_archive(path) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        for (kind, _), key in _keys_by_role(path, members).items():
            if kind == "x":
                with archive.open(members[key]) as file:
                    shape, _, dtype = _read_header(file)
                return are_signals(shape, dtype)
    return False


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """All the arrays in an archive. Python objects are refused, since loading them would run code."""
    with readable_archive(path) as archive:
        check_array_fits(str(path), sum(member.file_size for member in archive.infolist()))
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                return {name: array for name, array in arrays.items() if isinstance(array, np.ndarray)}
        except (ValueError, MemoryError, OSError, RuntimeError) as error:
            raise _not_numbers(path, error) from error


def map_member(path: Path, archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """An uncompressed array of the archive at `path`, mapped where it lies. NumPy would read it into memory."""
    member = archive.getinfo(name)
    try:
        with path.open("rb") as file:
            file.seek(member.header_offset)
            name_length, extra_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
            start = file.seek(name_length + extra_length, os.SEEK_CUR)
            shape, is_fortran, dtype = _read_header(file)
            offset = file.tell()
        if dtype.hasobject or offset - start + math.prod(shape) * dtype.itemsize > member.file_size:
            raise ValueError(f"{name} is not a whole array of numbers")
        return np.memmap(path, dtype, "r", offset, shape, "F" if is_fortran else "C")
    except ValueError as error:
        raise _not_numbers(path, error) from error


def verify_checksums(archive: zipfile.ZipFile) -> None:
    """Read the whole archive, inside `readable_archive`. Mapping it would not notice damage."""
    damaged = archive.testzip()
    if damaged is not None:
        raise UserError(f"{archive.filename} is damaged: the checksum of {damaged} does not match.")


@contextmanager
def readable_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    """The open archive, in a block where any damage to it becomes a message."""
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is cut off, or is not an .npz file (a saved web page?): {error}") from error


def _not_numbers(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} is damaged, or holds Python objects instead of numbers: {error}")


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0)(file)


def _keys_by_role(path: Path, arrays: Iterable[str]) -> dict[tuple[str, str], str]:
    """Each key by what it holds, "x" or "y", and by its split, which is "" if it names none."""
    keys: dict[tuple[str, str], str] = {}
    for key in arrays:
        for kind, pattern in _KINDS.items():
            before_or_after = rf"({pattern})[\W_]*(?P<after>[a-z]*)|(?P<before>[a-z]+?)[\W_]*({pattern})"
            match = re.fullmatch(before_or_after, key.lower())
            rest = match and (match["after"] or match["before"])
            split = split_named(rest) if rest else ""
            if match is None or split is None:
                continue
            if (kind, split) in keys:
                raise UserError(f"{path} holds both {keys[kind, split]} and {key}. Keep the one that is meant.")
            keys[kind, split] = key
    return keys


def _read_labels(arrays: dict[str, np.ndarray], names: list[str] | None) -> tuple[list[str], dict[str, np.ndarray]]:
    """The classes, and each array as indices into them. The first array says which classes there are."""
    if not arrays:
        return [], {}
    values = {key: _label_values(array, key) for key, array in arrays.items()}
    first_key, first = next(iter(values.items()))
    present = in_order(map(str, np.unique(first)))
    if first.dtype.kind == "U":
        classes = names or present
        coded = classes
    elif names is None or len(names) == len(present):  # such as labels from 1 to 10
        classes = names or present
        coded = present
    else:
        classes = names
        coded = [str(number) for number in range(len(names))]
    if len(set(classes)) < len(classes):
        classes = [
            f"{name} ({code})" if classes.count(name) > 1 else name for name, code in zip(classes, coded, strict=True)
        ]

    indices = {}
    for key, labels in values.items():
        distinct, inverse = np.unique(labels, return_inverse=True)
        whose = first_key if names is None else f"the {len(names)} class names cover"
        indices[key] = np.array(positions(list(map(str, distinct)), coded, key, whose))[inverse]
    return classes, indices


def _label_values(array: np.ndarray, key: str) -> np.ndarray:
    if not array.size:
        raise UserError(f"{key} is empty.")
    if array.dtype.kind in "US":
        return np.array(_as_text(array))
    return class_indices(array, name=key).numpy()


def _as_text(array: np.ndarray) -> list[str]:
    items = array.reshape(-1).tolist()
    return [canonical(item.decode(errors="replace") if isinstance(item, bytes) else str(item)) for item in items]
