"""The standard data sets, in the layouts that their publishers ship."""

import gzip
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from ams_adapters.cache import cache_folder, cache_path
from ams_adapters.datasets.arrays import make_pool
from ams_adapters.datasets.classes import numbered, positions
from ams_adapters.datasets.dataset import Dataset, Reading
from ams_adapters.datasets.folders import class_folders, labelled_files
from ams_adapters.datasets.images import make_pools
from ams_addon.contract.errors import UserError, unknown

_SPLITS = ("train", "test")
_TINY_IMAGENET_URL = "https://cs231n.stanford.edu/tiny-imagenet-200.zip"
_DOWNLOAD_TIMEOUT_SECONDS = 30
_DIGITS_TESTED = 500


def find_published(root: Path, wanted: str | None, reading: Reading) -> Dataset | None:
    """The published set in `root`, if there is one. Among several, `wanted` decides."""
    located = {name: layout.locate(root) for name, layout in _LAYOUTS.items()}
    found = {name: folder for name, folder in located.items() if folder is not None}
    if not found:
        return None
    if wanted not in found and len(found) > 1:
        raise UserError(f"{root} holds {' and '.join(found)}. Point --data at one of them.")
    name = wanted if wanted is not None and wanted in found else next(iter(found))
    try:
        dataset = _LAYOUTS[name].load(found[name], reading)
    except (RuntimeError, EOFError, gzip.BadGzipFile) as error:
        raise UserError(f"{found[name]} is not a whole, unaltered {name} under its publisher's names.") from error
    unaltered = reading.pixel_range is None and dataset.input_shape[1:] == (_LAYOUTS[name].side,) * 2
    return replace(dataset, name=name if unaltered else None)


def is_downloaded(name: str | None) -> bool:
    """Whether `download` can do without the network."""
    return name == "digits" or (name in _LAYOUTS and cache_path("data", str(name), "complete").exists())


def download(name: str, reading: Reading) -> Dataset:
    """The published set `name`, which is fetched into the cache once."""
    if name == "digits":
        return _digits(reading)
    if name not in _LAYOUTS:
        raise unknown("data set", name, [*_LAYOUTS, "digits"])
    root = cache_folder("data", name)
    if not is_downloaded(name):
        with FileLock(root / "lock"):  # other ranks and jobs wait, and then find it there
            if not is_downloaded(name):
                _download_into(root, name)
    dataset = find_published(root, name, reading)
    if dataset is None:
        raise UserError(f"{root} has lost its files. Delete it, or pass a local copy with --data.")
    return dataset


def _download_into(root: Path, name: str) -> None:
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT_SECONDS)
    try:
        _LAYOUTS[name].download(root)
    except (OSError, RuntimeError) as error:
        reason = str(error).strip().splitlines()[-1]
        raise OSError(f"Could not download {name} ({reason}). Pass a local copy with --data.") from error
    finally:
        socket.setdefaulttimeout(previous_timeout)
    (root / "complete").touch()


def _torchvision() -> Any:
    import torchvision  # slow to import, and .npz files do without it

    return torchvision.datasets


def _dataset(splits: Sequence[tuple[Any, Any]], classes: Sequence[str], reading: Reading) -> Dataset:
    train, test = (
        make_pool(np.asarray(x), np.asarray(y), f"x_{name}", reading)
        for (x, y), name in zip(splits, _SPLITS, strict=True)
    )
    return Dataset(train, test, list(classes))


def _cifar(kind: str, folder: Path, reading: Reading) -> Dataset:
    splits = [getattr(_torchvision(), kind)(folder.parent, train=name == "train") for name in _SPLITS]
    return _dataset([(split.data, split.targets) for split in splits], splits[0].classes, reading)


def _svhn(folder: Path, reading: Reading) -> Dataset:
    splits = [_torchvision().SVHN(folder, name) for name in _SPLITS]
    return _dataset([(split.data, split.labels) for split in splits], numbered(10), reading)


def _stl10(folder: Path, reading: Reading) -> Dataset:
    splits = [_torchvision().STL10(folder.parent, name) for name in _SPLITS]
    return _dataset([(split.data, split.labels) for split in splits], splits[0].classes, reading)


def _mnist(folder: Path, reading: Reading) -> Dataset:
    def read(pattern: str, header_bytes: int, shape: tuple[int, ...]) -> np.ndarray:
        paths = sorted(folder.glob(pattern))
        if not paths:
            raise UserError(f"{folder} lacks MNIST's file {pattern}.")
        content = paths[0].read_bytes()
        content = gzip.decompress(content) if paths[0].suffix == ".gz" else content
        try:
            return np.frombuffer(content, np.uint8, offset=header_bytes).reshape(-1, *shape)
        except ValueError as error:
            raise UserError(f"{paths[0]} is cut off.") from error

    splits = [(read(f"{name}-images*", 16, (28, 28)), read(f"{name}-labels*", 8, ())) for name in ("train", "t10k")]
    return _dataset(splits, numbered(10), reading)


def _tiny_imagenet(folder: Path, reading: Reading) -> Dataset:
    """Its labelled `val` split is the test set, as everywhere in the literature."""
    classes = sorted((folder / "wnids.txt").read_text("utf-8-sig").split())
    val = folder / "val"
    if [child.name for child in class_folders(val)] == ["images"]:
        lines = (val / "val_annotations.txt").read_text("utf-8-sig").splitlines()
        rows = [line.split() for line in lines if line.strip()]
        labels = positions([row[1] for row in rows], classes, str(val), "wnids.txt")
        test_files = [str(val / "images" / row[0]) for row in rows], labels
    else:  # most people sort it into class folders, for ImageFolder
        test_files = labelled_files(val, classes)
    splits = [labelled_files(folder / "train", classes), test_files]
    train, test = make_pools(splits, replace(reading, size=reading.size or (64, 64)))
    return Dataset(train, test, classes)


def _digits(reading: Reading) -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    splits = (slice(-_DIGITS_TESTED), slice(-_DIGITS_TESTED, None))
    return _dataset([(digits.images[rows] / 16, digits.target[rows]) for rows in splits], numbered(10), reading)


def _fetch(kind: str, splits: Sequence[str], root: Path) -> None:
    for options in [{"split": split} for split in splits] or [{}]:
        getattr(_torchvision(), kind)(root, download=True, **options)


def _fetch_tiny_imagenet(root: Path) -> None:
    _torchvision().utils.download_and_extract_archive(_TINY_IMAGENET_URL, root)


@dataclass(frozen=True)
class _Layout:
    folder: str  # what the download unpacks to
    marker: str  # a file that only this layout has
    side: int
    load: Callable[[Path, Reading], Dataset]
    download: Callable[[Path], None]

    def locate(self, root: Path) -> Path | None:
        candidates = (root, root / self.folder)
        return next((each for each in candidates if any(map(Path.is_file, each.glob(self.marker)))), None)


_LAYOUTS = {
    "cifar10": _Layout(
        "cifar-10-batches-py", "data_batch_1", 32, partial(_cifar, "CIFAR10"), partial(_fetch, "CIFAR10", ())
    ),
    "cifar100": _Layout("cifar-100-python", "meta", 32, partial(_cifar, "CIFAR100"), partial(_fetch, "CIFAR100", ())),
    "svhn": _Layout(".", "test_32x32.mat", 32, _svhn, partial(_fetch, "SVHN", _SPLITS)),
    "stl10": _Layout("stl10_binary", "train_X.bin", 96, _stl10, partial(_fetch, "STL10", ["train"])),
    "mnist": _Layout("MNIST/raw", "t10k-labels*", 28, _mnist, partial(_fetch, "MNIST", ())),
    "tinyimagenet": _Layout("tiny-imagenet-200", "wnids.txt", 64, _tiny_imagenet, _fetch_tiny_imagenet),
}
