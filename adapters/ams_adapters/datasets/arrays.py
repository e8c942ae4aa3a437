"""Arrays of images and labels, as people save them."""

import logging
import math
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ams_adapters.datasets.classes import canonical, in_order, positions
from ams_adapters.datasets.dataset import RANGE_CURE, Dataset, PixelRange, Reading, split_named
from ams_addon.contract.errors import UserError, listed
from ams_addon.contract.labels import class_indices
from ams_addon.data.pool import Pool
from ams_addon.runtime.memory import check_fits
from ams_addon.storage.digest import sample_ids

logger = logging.getLogger("ams")

_CHANNEL_COUNTS = (1, 3)
_VALUES_AT_ONCE = 2**24
_ROUNDING = 1e-5
_SMALLEST_SIDE = 4
_SIGNALS_CURE = "If they are not images, say so: --set layout=signals, or --layout signals."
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


def make_pool(images: np.ndarray, labels: np.ndarray | None, name: str, reading: Reading) -> Pool:
    """A pool in memory. Resized images are also known by what they were before. `name` is for messages."""
    if reading.layout == "signals" or _are_signals(images.shape, images.dtype):
        return Pool(as_signals(images, name), labels)
    x = as_images(images, name, reading.pixel_range)
    if reading.size is None or x.shape[2:] == reading.size:
        return Pool(x, labels)
    sizes = (f"{width}×{height}" for height, width in (x.shape[2:], reading.size))
    logger.warning("%s: %d image(s) are resized from %s to %s pixels.", name, len(x), *sizes)
    resized = resize(x, reading.size, name)
    return Pool(resized, labels, known_ids=np.stack([sample_ids(resized), sample_ids(x)], axis=1))


def holds_signals(path: Path) -> bool:
    """Whether the inputs in an `.npz` are plainly not images. Only the arrays' headers are read."""
    with suppress(UserError, OSError, ValueError), readable_archive(path) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        for (kind, _), key in _keys_by_role(path, members).items():
            if kind == "x":
                with archive.open(members[key]) as file:
                    is_first_version = np.lib.format.read_magic(file) == (1, 0)
                    read_header = (
                        np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
                    )
                    shape, _, dtype = read_header(file)
                return _are_signals(shape, dtype)
    return False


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
    _check_fits(f"{name} at {size[1]}×{size[0]} pixels", x[:, :, 0, 0].nbytes * size[0] * size[1])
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


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """All the arrays in an archive. Python objects are refused, since loading them would run code."""
    with readable_archive(path) as archive:
        _check_fits(str(path), sum(member.file_size for member in archive.infolist()))
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                return {name: array for name, array in arrays.items() if isinstance(array, np.ndarray)}
        except (ValueError, MemoryError, OSError, RuntimeError) as error:
            raise UserError(f"{path} is damaged, or holds Python objects instead of numbers: {error}") from error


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


@contextmanager
def readable_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    """The open archive, in a block where any damage to it becomes a message."""
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is cut off, or is not an .npz file (a saved web page?): {error}") from error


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


def _check_fits(what: str, size: int) -> None:
    cure = "Save the images as class folders, which are streamed."
    check_fits(f"Reading {what}", 2 * size, torch.device("cpu"), cure)  # converting them makes a copy


def _are_signals(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Rows of bytes that would fill a square picture may well be flattened images, so they are left undecided."""
    if len(shape) == 2:
        areas = (shape[1] // channels for channels in _CHANNEL_COUNTS if shape[1] % channels == 0)
        return dtype != np.uint8 or not any(math.isqrt(area) ** 2 == area >= 64 for area in areas)
    return len(shape) == 3 and min(shape[1:]) < _SMALLEST_SIDE
