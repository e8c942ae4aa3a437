"""Generated images, mapped from disk so that memory does not grow with their number."""

import logging
import shutil
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from filelock import FileLock

from ams_adapters.cache import cache_folder, file_stamp
from ams_adapters.datasets.arrays import channels_first, map_npy
from ams_adapters.datasets.classes import are_numbers, numbered, positions
from ams_adapters.datasets.dataset import Dataset
from ams_adapters.datasets.folders import class_folders, report_unused
from ams_adapters.datasets.generated.parts import JoinedArrays, find_parts
from ams_adapters.datasets.images import Decoder, image_files
from ams_adapters.datasets.npz import map_member, readable_archive, verify_checksums
from ams_addon.contract.errors import UserError, listed
from ams_addon.contract.labels import class_indices
from ams_addon.data.pool import Pool
from ams_addon.storage.digest import digest, digest_of_all, sample_ids
from ams_addon.storage.files import atomic_write

logger = logging.getLogger("ams")

Writer = Callable[[IO[bytes]], object]

_LABELS_AT_ONCE = 2**16
_IMAGES_AT_ONCE = 1024
_ARRAYS = ("image.npy", "label.npy")


def load_generated(path: str | Path | Sequence[str | Path], real: Dataset, labels: str | Path | None = None) -> Pool:
    """Generated images that go with the `real` data set, for `MixedBatches`.

    Args:
        path: Wang's or Gowal's `.npz` (`image`, `label`), Sehwag's `.bin`, or a tree of class folders. For a
            set in several parts: a list, a pattern such as "50m_part*.npz", or a folder of `.npz` files.
        real: the generated images must have its shape and all of its classes.
        labels: the `.npy` that goes with a `.bin`, if it is not beside it.

    Example:
        real = load_dataset("cifar10")
        batches = MixedBatches(real.train, load_generated("1m.npz", real))
    """
    paths = find_parts(path)
    if len(real.input_shape) != 3 or not real.classes:
        raise UserError("Generated images go with real images that have labels.")
    if labels is not None and len(paths) > 1:
        raise UserError("One file of labels cannot go with several parts. Put each part's labels beside it.")
    parts = [_open_part(each, labels, real) for each in paths]
    source = " + ".join(map(str, paths))
    names = numbered(len(real.classes)) if paths[0].is_dir() else _names_for_numbers(real)
    part = parts[0] if len(parts) == 1 else _joined(parts)
    return Pool(part.images, _class_positions(part.numbers, names, source, real), known_ids=part.ids)


@dataclass(frozen=True)
class _Part:
    images: Any  # N×C×H×W
    numbers: np.ndarray
    ids: np.ndarray
    folder: Path  # in the cache


def _joined(parts: list[_Part]) -> _Part:
    """The images stay where they are. Only the labels and ids are copied, a few bytes for each."""
    folder = cache_folder("generated", digest([[part.folder.name for part in parts]]))
    writers = {
        "label.npy": partial(_write_joined, [part.numbers for part in parts]),
        "ids.npy": partial(_write_joined, [part.ids for part in parts]),
    }
    _write_missing(folder, writers)
    numbers, ids = (map_npy(folder / name) for name in writers)
    return _Part(JoinedArrays([part.images for part in parts]), numbers, ids, folder)


def _write_joined(arrays: list[np.ndarray], target: IO[bytes]) -> None:
    dtype = np.result_type(*arrays)
    _write_header(target, dtype.str, (sum(map(len, arrays)), *arrays[0].shape[1:]))
    for array in arrays:
        target.write(array.astype(dtype).tobytes())


def _open_part(path: Path, labels: str | Path | None, real: Dataset) -> _Part:
    if path.is_dir():
        folder = _decoded(path, real)
        images, numbers = (map_npy(folder / name) for name in _ARRAYS)
    elif path.suffix.lower() == ".bin":
        images, numbers = _mapped_bin(path, labels, real)
        folder = cache_folder("generated", digest(file_stamp(path), real.input_shape, numbers))
    else:
        folder, (images, numbers) = _mapped_archive(path)

    view = channels_first(images, str(path))
    if view.dtype != np.uint8 or view.shape[1:] != real.input_shape or not len(view):
        raise UserError(f"{path} holds {view.dtype} images shaped {view.shape}; expected uint8 {real.input_shape}.")
    if numbers.size != len(view):
        raise UserError(f"The labels of {path} must be one class number for each of its {len(view):,} images.")
    _write_missing(folder, {"ids.npy": lambda file: _write_ids(file, view)})
    return _Part(view, numbers.reshape(-1), map_npy(folder / "ids.npy"), folder)


def _names_for_numbers(real: Dataset) -> list[str]:
    """A number means the class of that name if the classes are named by numbers, and else the class at that place."""
    return real.classes if are_numbers(real.classes) else numbered(len(real.classes))


def _class_positions(numbers: np.ndarray, names: list[str], path: str, real: Dataset) -> np.ndarray:
    present: set[int] = set()
    for start in range(0, len(numbers), _LABELS_AT_ONCE):
        chunk = class_indices(numbers[start : start + _LABELS_AT_ONCE], name=f"The labels of {path}")
        present.update(chunk.unique().tolist())
    labels = sorted(present)
    found = positions(list(map(str, labels)), names, path, "the real data")
    in_real_data = set(np.unique(real.training_set().all_labels()).tolist())
    missing = [real.classes[position] for position in sorted(in_real_data - set(found))]
    if missing:
        raise UserError(f"{path} has no image of {len(missing)} of the real classes ({listed(missing)}).")
    return numbers if found == labels else np.array(found)[np.searchsorted(labels, numbers)]


def _mapped_bin(path: Path, labels: str | Path | None, real: Dataset) -> tuple[np.ndarray, np.ndarray]:
    channels, height, width = real.input_shape
    labels_path = Path(labels or path.with_name(path.stem.replace("images", "labels") + ".npy"))
    if not labels_path.exists():
        raise UserError(f"{path} needs its labels, {labels_path.name}, or --set generated.labels=FILE")
    numbers = map_npy(labels_path)
    if not numbers.size or path.stat().st_size != numbers.size * height * width * channels:
        raise UserError(f"{path} is cut off, or does not hold {numbers.size:,} images of {width}×{height} pixels.")
    return np.memmap(path, np.uint8, "r", shape=(numbers.size, height, width, channels)), numbers


def _mapped_archive(path: Path) -> tuple[Path, list[np.ndarray]]:
    """Its folder in the cache, and its arrays: where they are, or if they are compressed, unpacked into that folder."""
    with readable_archive(path) as archive:
        missing = [name for name in _ARRAYS if name not in archive.namelist()]
        if missing:
            raise UserError(
                f"{path} has no array {Path(missing[0]).stem!r}. Generated data come as 'image' and 'label'."
            )
        if all(archive.getinfo(name).compress_type == zipfile.ZIP_STORED for name in _ARRAYS):
            folder = cache_folder("generated", digest(file_stamp(path)))
            _write_missing(folder, {"checksums-match": lambda _: verify_checksums(archive)})
            return folder, [map_member(path, archive, name) for name in _ARRAYS]
        members = [(archive.getinfo(name).CRC, archive.getinfo(name).file_size) for name in _ARRAYS]

        def copier(name: str) -> Writer:
            def copy(target: IO[bytes]) -> None:
                with archive.open(name) as source:
                    shutil.copyfileobj(source, target, 2**20)

            return copy

        folder = cache_folder("generated", digest([members]))
        _unpack_once(path, folder, sum(size for _, size in members), {name: copier(name) for name in _ARRAYS})
    return folder, [map_npy(folder / name) for name in _ARRAYS]


def _decoded(root: Path, real: Dataset) -> Path:
    """The cache's folder with the images as arrays. Decoding files on every draw would starve a GPU."""
    channels, height, width = real.input_shape
    children = class_folders(root)
    if not children:
        raise UserError(f"{root} holds no class folders with images.")
    names = [child.name for child in children]
    classes = _names_for_numbers(real) if are_numbers(names) else real.classes
    labels = positions(names, classes, str(root), "the real data")
    files = [image_files(child) for child in children]
    paths = [path for each in files for path in each]
    report_unused(root, paths)

    def write_images(target: IO[bytes]) -> None:
        decoder = Decoder(paths)
        _write_header(target, "|u1", (len(paths), height, width, channels))
        for path in paths:
            image = decoder(path)
            if image.size != (width, height):
                raise UserError(f"{path} is {image.width}×{image.height}, not {width}×{height} as the real images.")
            target.write(image.convert("L" if channels == 1 else "RGB").tobytes())
        decoder.report()

    def write_labels(target: IO[bytes]) -> None:
        np.save(target, np.repeat(labels, list(map(len, files))).astype(np.int32))

    stamps = digest_of_all(map(file_stamp, paths))
    folder = cache_folder("generated", digest(stamps, labels, list(map(len, files)), real.input_shape))
    size = len(paths) * height * width * channels
    _unpack_once(root, folder, size, dict(zip(_ARRAYS, (write_images, write_labels), strict=True)))
    return folder


def _unpack_once(source: Path, folder: Path, size: int, writers: Mapping[str, Writer]) -> None:
    if not all((folder / name).exists() for name in writers):
        free = shutil.disk_usage(folder).free
        if size > free:
            raise OSError(
                f"Unpacking {source} needs {size / 2**30:.1f} GiB in {folder}, which has {free / 2**30:.1f}. "
                "Set AMS_CACHE to a larger disk."
            )
        logger.warning("Unpacking %s into %s, once (%.1f GiB).", source, folder, size / 2**30)
    _write_missing(folder, writers)


def _write_missing(folder: Path, writers: Mapping[str, Writer]) -> None:
    with FileLock(folder / "lock"):  # a second process waits, and then finds them written
        for name, write in writers.items():
            if not (folder / name).exists():
                with atomic_write(folder / name) as file:
                    write(file)


def _write_ids(target: IO[bytes], images: np.ndarray) -> None:
    _write_header(target, "<i8", (len(images), 1))
    for start in range(0, len(images), _IMAGES_AT_ONCE):
        chunk = np.array(images[start : start + _IMAGES_AT_ONCE], order="C")
        target.write(sample_ids(torch.from_numpy(chunk)).tobytes())


def _write_header(target: IO[bytes], dtype: str, shape: tuple[int, ...]) -> None:
    np.lib.format.write_array_header_1_0(target, {"descr": dtype, "fortran_order": False, "shape": shape})
