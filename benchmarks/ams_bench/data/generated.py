"""Generated images, mapped from disk so that memory does not grow with their number."""

import shutil
from pathlib import Path

import numpy as np
from filelock import FileLock

from ams_addon.training import Pool
from ams_addon.training.checkpoint import atomic_write
from ams_bench.data import folders
from ams_bench.data.arrays import channels_first, readable_archive
from ams_bench.data.cache import cache_folder, digest
from ams_bench.data.dataset import Dataset

_LABELS_AT_ONCE = 2**16


def load_generated(path: Path | None, labels_path: Path | None, real: Dataset) -> Pool:
    """Wang's or Gowal's `.npz`, Sehwag's `.bin` with its labels, or class folders; checked against `real`."""
    if path is None:
        raise ValueError("This recipe mixes in generated images. Say where they are: --set generated.path=FILE")
    if not path.exists():
        raise FileNotFoundError(f"There are no generated images at {path}.")
    channels, height, width = real.image_shape
    if path.is_dir():
        numbered = all(child.name.isdecimal() for child in folders.subfolders(path))
        names = [str(number) for number in range(len(real.classes))] if numbered else real.classes
        paths, numbers = folders.labelled_files(path, names)
        if (size := folders.usual_size(paths, None)) != (width, height):
            raise ValueError(f"The images in {path} are {size[0]}×{size[1]}, and the real ones {width}×{height}.")
        return folders.pool_of(paths, numbers, size, stream=True)
    if path.suffix.lower() == ".bin":
        labels_path = labels_path or path.with_name(path.stem.replace("images", "labels") + ".npy")
        if not labels_path.exists():
            raise FileNotFoundError(f"{path} needs its labels, {labels_path.name}, or --set generated.labels=FILE")
        labels = np.load(labels_path, mmap_mode="r")
        if path.stat().st_size != len(labels) * height * width * channels:
            raise ValueError(f"{path} is cut off, or does not hold {len(labels):,} images of {width}×{height} pixels.")
        images = np.memmap(path, np.uint8, "r", shape=(len(labels), height, width, channels))
    else:
        images, labels = (np.load(file, mmap_mode="r") for file in _unpacked(path))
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


def _unpacked(path: Path) -> list[Path]:
    """NumPy cannot map an archive's members, so they are streamed once into the cache."""
    with readable_archive(path) as archive:
        if missing := {"image.npy", "label.npy"} - set(archive.namelist()):
            raise ValueError(f"{path} has no array {min(missing)[:-4]!r}. Generated data come as 'image' and 'label'.")
        members = [archive.getinfo(name) for name in ("image.npy", "label.npy")]
        folder = cache_folder("generated", digest([(member.CRC, member.file_size) for member in members]))
        with FileLock(folder / "lock"):
            absent = [member for member in members if not (folder / member.filename).exists()]
            needed, free = sum(member.file_size for member in absent), shutil.disk_usage(folder).free
            if needed > free:
                raise OSError(
                    f"Unpacking {path} needs {needed / 2**30:.1f} GiB in {folder}, which has {free / 2**30:.1f}. "
                    "Set AMS_CACHE to a larger disk."
                )
            for member in absent:
                with archive.open(member) as source, atomic_write(folder / member.filename) as target:
                    shutil.copyfileobj(source, target, 2**20)
    return [folder / member.filename for member in members]
