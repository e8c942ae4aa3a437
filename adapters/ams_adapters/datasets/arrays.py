"""Arrays of images or signals, in the types and layouts that people save them in."""

import logging
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ams_adapters.datasets.dataset import RANGE_CURE, PixelRange, Reading
from ams_addon.contract.errors import UserError
from ams_addon.data.pool import Pool
from ams_addon.runtime.memory import check_fits
from ams_addon.storage.digest import sample_ids

logger = logging.getLogger("ams")

_CHANNEL_COUNTS = (1, 3)
_VALUES_AT_ONCE = 2**24
_ROUNDING = 1e-5
_SMALLEST_SIDE = 4
_SIGNALS_CURE = "If they are not images, say so: --set layout=signals, or --layout signals."


def make_pool(images: np.ndarray, labels: np.ndarray | None, name: str, reading: Reading) -> Pool:
    """A pool in memory. Resized images are also known by what they were before. `name` is for messages."""
    if reading.layout == "signals" or are_signals(images.shape, images.dtype):
        return Pool(as_signals(images, name), labels)
    x = as_images(images, name, reading.pixel_range)
    if reading.size is None or x.shape[2:] == reading.size:
        return Pool(x, labels)
    sizes = (f"{width}×{height}" for height, width in (x.shape[2:], reading.size))
    logger.warning("%s: %d image(s) are resized from %s to %s pixels.", name, len(x), *sizes)
    resized = resize(x, reading.size, name)
    return Pool(resized, labels, known_ids=np.stack([sample_ids(resized), sample_ids(x)], axis=1))


def as_signals(array: np.ndarray, name: str) -> Tensor:
    """Feature vectors, N×D, or signals, N×C×L, as float32 in their own units."""
    if array.dtype.kind not in "buif" or not array.size or array.ndim not in (2, 3):
        raise UserError(f"{name} must hold numbers shaped N×D or N×C×L, not {array.dtype} shaped {array.shape}.")
    values = np.array(array, np.float32, order="C")
    if not np.isfinite(values).all():
        raise UserError(
            f"{name} holds NaN or inf, first in row {np.argwhere(~np.isfinite(values))[0, 0]}. Fill those in."
        )
    return torch.from_numpy(values)


def resize(x: Tensor, size: tuple[int, ...], name: str) -> Tensor:
    """Images, N×C×H×W, at another (height, width) and in the same type."""
    check_array_fits(f"{name} at {size[1]}×{size[0]} pixels", x[:, :, 0, 0].nbytes * size[0] * size[1])
    chunks = (F.interpolate(chunk.float(), size, mode="bilinear", antialias=True) for chunk in x.split(1024))
    return torch.cat([chunk.round().byte() if x.dtype == torch.uint8 else chunk.clamp(0, 1) for chunk in chunks])


def channels_first(images: np.ndarray, name: str) -> np.ndarray:
    """A view shaped N×C×H×W."""
    if images.ndim == 3:
        return images[:, None]
    if images.ndim == 4:
        may_be_first = images.shape[1] in _CHANNEL_COUNTS
        may_be_last = images.shape[3] in _CHANNEL_COUNTS
        if may_be_first != may_be_last:
            return images if may_be_first else images.transpose(0, 3, 1, 2)
    expected = "N×H×W, N×H×W×C or N×C×H×W, with 1 or 3 channels"
    raise UserError(f"{name} is shaped {images.shape}, and images are {expected}. {_SIGNALS_CURE}")


def as_images(array: np.ndarray, name: str, pixel_range: PixelRange | None = None) -> Tensor:
    """N×C×H×W; uint8 wherever that loses nothing, so that the same images give the same run however they were saved."""
    images = channels_first(array, name)
    if images.dtype.kind not in "buif" or not images.size:
        raise UserError(f"{name} holds no images: it has type {images.dtype} and shape {array.shape}.")
    if pixel_range is not None:
        black, white = pixel_range
        images = (images.astype(np.float32) - black) / (white - black)
        clipped = int(((images < -_ROUNDING) | (images > 1 + _ROUNDING)).any((1, 2, 3)).sum())
        if clipped:
            logger.warning("%s: %d image(s) have values beyond pixel_range, which are clipped.", name, clipped)
        images = images.clip(0, 1)
    return torch.from_numpy(np.array(images if images.dtype == np.uint8 else _rescaled(images, name), order="C"))


def map_npy(path: Path) -> np.ndarray:
    """An `.npy` file, mapped from disk."""
    try:
        array = np.load(path, mmap_mode="r")
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is cut off, or is not an .npy file of numbers: {error}") from error
    if not isinstance(array, np.ndarray):
        array.close()
        raise UserError(f"{path} is an archive of arrays. Expected one array, as numpy.save writes it.")
    return array


def _rescaled(images: np.ndarray, name: str) -> np.ndarray:
    """Bytes for whole numbers up to 255 and for their 255ths; float32 for other values in [0, 1]."""
    low = float(images.min())
    high = float(images.max())
    if np.isnan(low):
        raise UserError(f"{name} holds NaN.")
    scale = 255 if high <= 1 + _ROUNDING else 1
    tolerance = 0.07 if images.dtype == np.float16 else 1e-3
    pieces = np.array_split(images, 1 + images.size // _VALUES_AT_ONCE)

    def levels() -> Iterator[np.ndarray]:
        return (piece.astype(np.float32) * scale for piece in pieces)

    if low >= -_ROUNDING and high <= 255 and all((abs(each - each.round()) <= tolerance).all() for each in levels()):
        return np.concatenate([each.round().astype(np.uint8) for each in levels()])
    if low >= -_ROUNDING and scale == 255:
        return images.astype(np.float32).clip(0, 1)
    raise UserError(
        f"{name} spans [{low:.3g}, {high:.4g}]. Expected whole numbers up to 255 or floats in [0, 1]; if the images "
        f"are normalised, undo that, because the model normalises for itself. {RANGE_CURE} {_SIGNALS_CURE}"
    )


def check_array_fits(what: str, size: int) -> None:
    """Refuse to read `size` bytes that memory could not hold."""
    cure = "Save the images as class folders, which are streamed."
    check_fits(f"Reading {what}", 2 * size, torch.device("cpu"), cure)  # converting them makes a copy


def are_signals(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Whether an array is plainly not images. Rows of bytes that would fill a square may be flattened ones."""
    if len(shape) == 2:
        areas = (shape[1] // channels for channels in _CHANNEL_COUNTS if shape[1] % channels == 0)
        return dtype != np.uint8 or not any(math.isqrt(area) ** 2 == area >= 64 for area in areas)
    return len(shape) == 3 and min(shape[1:]) < _SMALLEST_SIDE
