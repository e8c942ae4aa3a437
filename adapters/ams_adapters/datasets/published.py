"""The standard data sets, in the layouts that their publishers ship."""

import gzip
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ams_adapters.suggest import unknown
from ams_bench.data import folders
from ams_bench.data.arrays import make_pool
from ams_bench.data.cache import cache_folder
from ams_bench.data.dataset import Dataset

_DIGITS = [str(digit) for digit in range(10)]
_TINY_IMAGENET_URL = "https://cs231n.stanford.edu/tiny-imagenet-200.zip"
_DOWNLOAD_TIMEOUT_SECONDS = 30


def _torchvision() -> Any:
    import torchvision  # slow to import, and .npz files do without it

    return torchvision.datasets


def _dataset(splits: list[tuple[Any, Any]], classes: list[str], size: int | None) -> Dataset:
    pairs = zip(splits, ("train", "test"), strict=True)
    train, test = (make_pool(np.asarray(x), np.asarray(y), split, size) for (x, y), split in pairs)
    return Dataset(train, test, list(classes))


def _cifar(kind: str) -> Callable[[Path, int | None], Dataset]:
    def load(folder: Path, size: int | None) -> Dataset:
        splits = [getattr(_torchvision(), kind)(folder.parent, train=train) for train in (True, False)]
        return _dataset([(split.data, split.targets) for split in splits], splits[0].classes, size)

    return load


def _svhn(folder: Path, size: int | None) -> Dataset:
    splits = [_torchvision().SVHN(folder, split) for split in ("train", "test")]
    return _dataset([(split.data, split.labels) for split in splits], _DIGITS, size)


def _stl10(folder: Path, size: int | None) -> Dataset:
    splits = [_torchvision().STL10(folder.parent, split) for split in ("train", "test")]
    return _dataset([(split.data, split.labels) for split in splits], splits[0].classes, size)


def _mnist(folder: Path, size: int | None) -> Dataset:
    def read(pattern: str, header: int) -> np.ndarray:
        if not (paths := sorted(folder.glob(pattern))):
            raise ValueError(f"{folder} lacks MNIST's file {pattern}.")
        with (gzip.open if paths[0].suffix == ".gz" else open)(paths[0], "rb") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header)

    splits = [(read(f"{s}-images*", 16).reshape(-1, 28, 28), read(f"{s}-labels*", 8)) for s in ("train", "t10k")]
    return _dataset(splits, _DIGITS, size)


def _tiny_imagenet(folder: Path, size: int | None) -> Dataset:
    """Its labelled `val` split is the test set, as everywhere in the literature."""
    classes, shape = sorted((folder / "wnids.txt").read_text("utf-8-sig").split()), (size or 64,) * 2
    lines = (folder / "val" / "val_annotations.txt").read_text("utf-8-sig").splitlines()
    rows = [line.split() for line in lines if line.strip()]
    paths, labels = [str(folder / "val" / "images" / row[0]) for row in rows], [classes.index(row[1]) for row in rows]
    train = folders.pool_of(*folders.labelled_files(folder / "train", classes), shape)
    return Dataset(train, folders.pool_of(paths, labels, shape), classes)


def _fetch(kind: str, *splits: str) -> Callable[[Path], object]:
    arguments = [{"split": split} for split in splits] or [{}]
    return lambda root: [getattr(_torchvision(), kind)(root, download=True, **options) for options in arguments]


@dataclass(frozen=True)
class _Layout:
    folder: str  # what the download unpacks to
    marker: str  # a file that only this layout has
    load: Callable[[Path, int | None], Dataset]
    download: Callable[[Path], object]

    def locate(self, root: Path) -> Path | None:
        return next((folder for folder in (root, root / self.folder) if any(folder.glob(self.marker))), None)


_LAYOUTS = {
    "cifar10": _Layout("cifar-10-batches-py", "data_batch_1", _cifar("CIFAR10"), _fetch("CIFAR10")),
    "cifar100": _Layout("cifar-100-python", "meta", _cifar("CIFAR100"), _fetch("CIFAR100")),
    "svhn": _Layout(".", "test_32x32.mat", _svhn, _fetch("SVHN", "train", "test")),
    "stl10": _Layout("stl10_binary", "train_X.bin", _stl10, _fetch("STL10", "train")),
    "mnist": _Layout("MNIST/raw", "t10k-labels*", _mnist, _fetch("MNIST")),
    "tinyimagenet": _Layout(
        "tiny-imagenet-200",
        "wnids.txt",
        _tiny_imagenet,
        lambda root: _torchvision().utils.download_and_extract_archive(_TINY_IMAGENET_URL, root),
    ),
}


def find_published(root: Path, wanted: str | None, size: int | None) -> Dataset | None:
    """The published set in `root`, if there is one. Among several, `wanted` decides."""
    found = {name: folder for name, layout in _LAYOUTS.items() if (folder := layout.locate(root))}
    if not found:
        return None
    if wanted not in found and len(found) > 1:
        raise ValueError(f"{root} holds {' and '.join(found)}. Point --data at one of them.")
    name = wanted if wanted in found else next(iter(found))
    try:
        dataset = _LAYOUTS[name].load(found[name], size)
    except (RuntimeError, EOFError) as error:
        raise ValueError(f"{found[name]} is not a whole, unaltered {name} under its publisher's names.") from error
    dataset.name = name if size is None else None
    return dataset


def download(name: str, size: int | None) -> Dataset:
    if name == "digits":
        return _digits(size)
    if name not in _LAYOUTS:
        raise unknown("data set", name, [*_LAYOUTS, "digits"])
    root, timeout = cache_folder("data", name), socket.getdefaulttimeout()
    if not (root / "complete").exists():
        socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT_SECONDS)
        try:
            _LAYOUTS[name].download(root)
        except (OSError, RuntimeError) as error:
            reason = str(error).strip().splitlines()[-1]
            raise OSError(f"Could not download {name} ({reason}). Pass a local copy with --data.") from error
        finally:
            socket.setdefaulttimeout(timeout)
        (root / "complete").touch()
    if (dataset := find_published(root, name, size)) is None:
        raise OSError(f"{root} has lost its files. Delete it, or pass a local copy with --data.")
    return dataset


def _digits(size: int | None) -> Dataset:
    from sklearn.datasets import load_digits

    digits = load_digits()
    x, y = digits.images / 16, digits.target
    return _dataset([(x[:-500], y[:-500]), (x[-500:], y[-500:])], _DIGITS, size)
