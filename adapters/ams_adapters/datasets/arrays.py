"""Arrays of images and labels, as people save them."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

from ams_addon.training import Pool
from ams_bench.data.dataset import Dataset
from ams_bench.memory import check_array_fits

MAX_CLASSES = 100_000
_CHANNEL_COUNTS = (1, 3)


def channels_first(images: np.ndarray, name: str) -> np.ndarray:
    """A view shaped N×C×H×W."""
    if images.ndim == 3:
        return images[:, None]
    if images.ndim == 4:
        first, last = images.shape[1] in _CHANNEL_COUNTS, images.shape[3] in _CHANNEL_COUNTS
        if first != last:
            return images if first else images.transpose(0, 3, 1, 2)
    raise ValueError(f"{name} is shaped {images.shape}. Expected N×H×W, N×H×W×C or N×C×H×W, with 1 or 3 channels.")


def as_images(array: np.ndarray, name: str) -> torch.Tensor:
    """uint8 wherever that loses nothing, so that the same images give the same run however they were saved."""
    images = channels_first(array, name)
    if images.dtype.kind not in "buif" or not images.size:
        raise ValueError(f"{name} holds no images: it has type {images.dtype} and shape {array.shape}.")
    if images.dtype != np.uint8:
        low, high = float(images.min()), float(images.max())
        if np.isnan(low):
            raise ValueError(f"{name} holds NaN.")
        scale = 255 if high <= 1 + 1e-5 else 1
        tolerance = 0.07 if images.dtype == np.float16 else 1e-3
        pieces = np.array_split(images, 1 + images.size // 2**24)
        levels = (piece.astype(np.float32) * scale for piece in pieces)
        on_grid = low >= -1e-5 and high <= 255 and all((abs(v - v.round()) <= tolerance).all() for v in levels)
        if on_grid:
            images = np.concatenate([(piece.astype(np.float32) * scale).round().astype(np.uint8) for piece in pieces])
        elif low >= -1e-5 and scale == 255:
            images = images.astype(np.float32).clip(0, 1)
        else:
            raise ValueError(
                f"{name} spans [{low:.3g}, {high:.3g}]. Expected whole numbers up to 255 or floats in [0, 1]; if the "
                "images are normalised, undo that, because the model normalises for itself."
            )
    return torch.from_numpy(np.array(images, order="C"))


def as_labels(array: np.ndarray, name: str) -> np.ndarray:
    """Class indices from a vector, a column or one-hot rows."""
    if array.dtype.kind not in "buif" or array.ndim not in (1, 2) or not array.size:
        raise ValueError(f"{name} must hold class numbers, not type {array.dtype} and shape {array.shape}.")
    if array.ndim == 2 and array.shape[1] > 1:
        if not (np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all()):
            raise ValueError(f"{name} has {array.shape[1]} columns but is not one-hot.")
        array = array.argmax(1)
    values = array.reshape(-1).astype(np.float64)
    if (stray := values[~((values >= 0) & (values < MAX_CLASSES) & (values == values.round()))]).size:
        raise ValueError(f"{name} holds {stray[0]:g}. Labels are whole numbers from 0 to {MAX_CLASSES - 1:,}.")
    return values.astype(np.int64)


def make_pool(images: np.ndarray, labels: np.ndarray | None, split: str, size: int | None) -> Pool:
    x = as_images(images, f"x_{split}")
    if size is not None and x.shape[2:] != (size, size):
        check_array_fits(len(x) * x.shape[1] * size**2 * x.element_size(), f"x_{split} at {size} pixels")
        resized = (F.interpolate(chunk.float(), size, mode="bilinear", antialias=True) for chunk in x.split(1024))
        x = torch.cat([chunk.round().byte() if x.dtype == torch.uint8 else chunk.clamp(0, 1) for chunk in resized])
    return Pool(x, None if labels is None else torch.from_numpy(as_labels(labels, f"y_{split}")))


@contextmanager
def readable_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise ValueError(f"{path} is cut off, or is not an .npz file (a saved web page?): {error}") from error


def read_npz(path: Path) -> dict[str, np.ndarray]:
    with readable_archive(path) as archive:
        check_array_fits(sum(member.file_size for member in archive.infolist()), str(path))
        try:
            with np.load(path, allow_pickle=False) as arrays:
                return {name: array for name, array in arrays.items() if isinstance(array, np.ndarray)}
        except (ValueError, MemoryError, OSError, RuntimeError) as error:
            raise ValueError(f"{path} is damaged, or holds Python objects instead of numbers: {error}") from error


def load_npz(path: Path, size: int | None) -> Dataset:
    arrays = read_npz(path)
    if "x_train" not in arrays or ("x_test" in arrays and "y_test" not in arrays):
        raise ValueError(f"{path} holds {', '.join(arrays) or 'nothing'}. Expected x_train, y_train, x_test, y_test.")
    train = make_pool(arrays["x_train"], arrays.get("y_train"), "train", size)
    test = make_pool(arrays["x_test"], arrays["y_test"], "test", size) if "x_test" in arrays else None
    names = [str(name) for name in arrays.get("classes", np.empty(0)).reshape(-1)]
    count = 0 if train.labels is None else int(train.labels.max()) + 1
    if test is not None:
        if test.images.shape[1:] != train.images.shape[1:]:
            raise ValueError(f"x_train is shaped {arrays['x_train'].shape} but x_test {arrays['x_test'].shape}.")
        if count and test.labels.max() >= max(count, len(names)):
            raise ValueError(f"y_test holds class {int(test.labels.max())}, but y_train stops at {count - 1}.")
    return Dataset(train, test, names if len(names) >= count else [str(label) for label in range(count)])
