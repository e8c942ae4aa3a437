"""Generated images, mapped from disk so that memory does not grow with their number."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np
from filelock import FileLock

from ams_addon.training import Pool
from ams_addon.training.checkpoint import atomic_write
from ams_bench.data import folders
from ams_bench.data.arrays import channels_first, readable_archive
from ams_bench.data.cache import cache_folder, digest
from ams_bench.data.dataset import Dataset
from ams_bench.progress import progress, say

_LABELS_AT_ONCE = 2**16
_ARRAYS = ("image.npy", "label.npy")


def load_generated(path: Path | None, labels_path: Path | None, real: Dataset) -> Pool:
    """Wang's or Gowal's `.npz`, Sehwag's `.bin` with its labels, or class folders; checked against `real`."""
    if path is None:
        raise ValueError("This recipe mixes in generated images. Say where they are: --set generated.path=FILE")
    if not path.exists():
        raise FileNotFoundError(f"There are no generated images at {path}.")
    channels, height, width = real.image_shape
    if path.suffix.lower() == ".bin":
        labels_path = labels_path or path.with_name(path.stem.replace("images", "labels") + ".npy")
        if not labels_path.exists():
            raise FileNotFoundError(f"{path} needs its labels, {labels_path.name}, or --set generated.labels=FILE")
        labels = np.load(labels_path, mmap_mode="r")
        if path.stat().st_size != len(labels) * height * width * channels:
            raise ValueError(f"{path} is cut off, or does not hold {len(labels):,} images of {width}×{height} pixels.")
        images = np.memmap(path, np.uint8, "r", shape=(len(labels), height, width, channels))
    else:
        files = _decoded(path, real) if path.is_dir() else _unpacked(path)
        images, labels = (np.load(file, mmap_mode="r") for file in files)
    view = channels_first(images, str(path))
    if view.dtype != np.uint8 or view.shape[1:] != real.image_shape or not len(view):
        raise ValueError(f"{path} holds {view.dtype} images shaped {view.shape}; expected uint8 {real.image_shape}.")
    _check_labels(labels, len(real.classes), path)
    return Pool(view, labels.reshape(-1))


def _check_labels(labels: np.ndarray, classes: int, path: Path) -> None:
    if labels.dtype.kind not in "uif" or labels.size != len(labels):
        raise ValueError(f"The labels of {path} must be one class number per image.")
    for start in range(0, len(labels), _LABELS_AT_ONCE):
        chunk = labels[start : start + _LABELS_AT_ONCE]
        if (stray := chunk[~((chunk >= 0) & (chunk < classes) & (chunk % 1 == 0))]).size:
            raise ValueError(f"{path} holds the label {stray[0]}, and the real data have classes 0 to {classes - 1}.")


def _cached(path: Path, identity: object, size: int, write: Callable[[str, IO[bytes]], None]) -> list[Path]:
    """The two arrays in the cache, written by `write(name, file)` if they are not there yet."""
    folder = cache_folder("generated", digest(identity))
    with FileLock(folder / "lock"):
        if not all((folder / name).exists() for name in _ARRAYS):
            if size > (free := shutil.disk_usage(folder).free):
                raise OSError(
                    f"Unpacking {path} needs {size / 2**30:.1f} GiB in {folder}, which has {free / 2**30:.1f}. "
                    "Set AMS_CACHE to a larger disk."
                )
            say(f"Unpacking {path} into {folder}, once ({size / 2**30:.1f} GiB).")
            for name in _ARRAYS:
                with atomic_write(folder / name) as file:
                    write(name, file)
    return [folder / name for name in _ARRAYS]


def _unpacked(path: Path) -> list[Path]:
    """NumPy cannot map an archive's members."""
    with readable_archive(path) as archive:
        if missing := set(_ARRAYS) - set(archive.namelist()):
            raise ValueError(f"{path} has no array {min(missing)[:-4]!r}. Generated data come as 'image' and 'label'.")
        members = [(archive.getinfo(name).CRC, archive.getinfo(name).file_size) for name in _ARRAYS]

        def write(name: str, target: IO[bytes]) -> None:
            with archive.open(name) as source:
                shutil.copyfileobj(source, target, 2**20)

        return _cached(path, members, sum(size for _, size in members), write)


def _decoded(root: Path, real: Dataset) -> list[Path]:
    """Decoding files on every draw would starve a GPU. Class folders are named as the real classes, or numbered."""
    channels, height, width = real.image_shape
    numbers = {str(number): number for number in range(len(real.classes))}
    numbers |= {name: number for number, name in enumerate(real.classes)}
    classes = []  # each one's folder, label, size and identity; only one class's file names are held at a time
    for child in folders.subfolders(root):
        if files := folders.image_files(child):
            if (label := numbers.get(child.name, numbers.get(child.name.lstrip("0") or "0"))) is None:
                raise ValueError(f"{child} is neither the name nor the number of a class of the real data.")
            stamp = sum(Path(file).stat().st_mtime_ns for file in files)
            classes.append((child.resolve(), label, len(files), stamp))
    if not (count := sum(size for _, _, size, _ in classes)):
        raise ValueError(f"{root} holds no class folders with images.")

    def write(name: str, target: IO[bytes]) -> None:
        kind, shape = ("|u1", (count, height, width, channels)) if name == "image.npy" else ("<i4", (count,))
        np.lib.format.write_array_header_1_0(target, {"descr": kind, "fortran_order": False, "shape": shape})
        with progress(name) as update:
            for done, (child, label, size, _) in enumerate(classes):
                update(done, len(classes))
                if name == "label.npy":
                    target.write(np.full(size, label, kind).tobytes())
                    continue
                for file in folders.image_files(child):
                    if (image := folders.open_image(file)).size != (width, height):
                        raise ValueError(
                            f"{file} is {image.width}×{image.height}, not {width}×{height} as real images."
                        )
                    target.write(image.convert("L" if channels == 1 else "RGB").tobytes())

    return _cached(root, (classes, real.image_shape), count * (height * width * channels + 4), write)
