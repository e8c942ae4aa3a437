"""Image files: finding them, decoding them as a viewer would, and knowing them by their content."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from ams_adapters.cache import cache_path, file_stamp
from ams_adapters.datasets.classes import canonical
from ams_adapters.datasets.dataset import RANGE_CURE, PixelRange, Reading
from ams_addon.contract.errors import UserError
from ams_addon.data.pool import Pool
from ams_addon.storage.digest import digest, sample_ids, short_id
from ams_addon.storage.files import load_tensors, save_tensors

logger = logging.getLogger("ams")

SUFFIXES = (
    *(".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".avif", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".tga", ".ppm", ".pgm", ".pbm", ".pnm"),
)
MAX_RESIDENT_BYTES = 2**31
LARGEST_DEFAULT_SIZE = 224
_DESKTOP_DEBRIS = (".", "__MACOSX", "@eaDir", "$RECYCLE", "Thumbs.db", "desktop.ini")
_FILES_SURVEYED = 200
_WHITE_16_BITS = 2**16 - 1


def listing(folder: Path) -> tuple[list[Path], list[str]]:
    """A folder's subfolders and files, sorted, without what desktops leave. A link back up the tree is left out."""
    with os.scandir(folder) as entries:
        visible = sorted(
            (e for e in entries if not e.name.startswith(_DESKTOP_DEBRIS)), key=lambda e: canonical(e.name)
        )
    subfolders = [Path(entry) for entry in visible if entry.is_dir()]
    above = {each.resolve() for each in (folder, *folder.parents)} if subfolders else set()
    files = [entry.path for entry in visible if not entry.is_dir()]
    return [each for each in subfolders if each.resolve() not in above], files


def all_files(folder: Path) -> list[str]:
    """The files at any depth, through links too."""
    subfolders, files = listing(folder)
    return files + [file for each in subfolders for file in all_files(each)]


def is_image(file: str) -> bool:
    """Whether its suffix is that of a format that we read."""
    return file.lower().endswith(SUFFIXES)


def image_files(folder: Path) -> list[str]:
    """The image files at any depth."""
    return list(filter(is_image, all_files(folder)))


class Decoder:
    """Opens the images of one data set, `paths`, as upright RGB with transparency shown against white.

    No single image tells the range of values that are deeper than eight bits. It is declared, or plain from them all.
    """

    def __init__(self, paths: Sequence[str], pixel_range: PixelRange | None = None) -> None:
        self._paths = paths
        self._declared = pixel_range
        self._surveyed: dict[np.dtype, PixelRange] = {}
        self._remarks: dict[str, set[str]] = {}

    def __call__(self, path: str) -> Image.Image:
        """The image in the file."""
        with _opened(path) as file:
            if getattr(file, "is_animated", False) and file.format != "MPO":  # a camera's second frame is a preview
                self.remark("have several frames, of which only the first is used", path)
            values = _deep_values(file)
            image = ImageOps.exif_transpose(file) if values is None else self._to_bytes(values, path)
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")

    def usual_size(self, paths: Sequence[str]) -> tuple[int, int]:
        """The commonest (height, width) of these images, or 224 pixels square if that is larger."""
        sizes = Counter(self(path).size for path in paths[:: max(1, len(paths) // 50)])
        width, height = sizes.most_common(1)[0][0]
        return (height, width) if max(width, height) <= LARGEST_DEFAULT_SIZE else (LARGEST_DEFAULT_SIZE,) * 2

    def report(self) -> None:
        """Log what was lost in decoding so far."""
        for remark, paths in self._remarks.items():
            logger.warning("%d image(s), such as %s, %s.", len(paths), min(paths), remark)
        self._remarks = {}

    def remark(self, remark: str, path: str) -> None:
        """Count an image under `remark`, for `report`."""
        self._remarks.setdefault(remark, set()).add(path)

    def _to_bytes(self, values: np.ndarray, path: str) -> Image.Image:
        if not np.isfinite(values).all():
            raise UserError(f"{path} holds NaN or inf.")
        black, white = self._declared or self._evident_range(values, path)
        if values.ndim == 3 and white - black < _WHITE_16_BITS / 2:
            raise UserError(f"{path} is in 16-bit colour, of which Pillow reads the upper half. Save it with 8 bits.")
        if values.min() < black or values.max() > white:
            if self._declared is None:
                raise UserError(f"{path} spans [{values.min():g}, {values.max():g}], unlike the others. {RANGE_CURE}")
            self.remark("have values beyond pixel_range, which are clipped", path)
        if (black, white) == (0, _WHITE_16_BITS):
            return Image.fromarray((values.clip(black, white) // 256).astype(np.uint8))
        levels = (values.astype(np.float64) - black) * 255 / (white - black)
        return Image.fromarray(levels.clip(0, 255).round().astype(np.uint8))

    def _evident_range(self, values: np.ndarray, path: str) -> PixelRange:
        """Floats within [0, 1], and 16 bits of which the highest is used, can mean only one thing."""
        if values.dtype not in self._surveyed:
            extremes = [values.min(), values.max()]
            for other in self._paths[:: max(1, len(self._paths) // _FILES_SURVEYED)]:
                with _opened(other) as file:
                    others = _deep_values(file)
                if others is not None and others.dtype == values.dtype:
                    extremes += [others.min(), others.max()]
            low = min(extremes)
            high = max(extremes)
            white = 1 if values.dtype.kind == "f" else _WHITE_16_BITS
            is_signed = values.dtype.kind == "i" and not path.lower().endswith((".png", ".pgm", ".pnm"))
            if low < 0 or not white / 2 < high <= white or is_signed:
                raise UserError(
                    f"Images such as {path} hold {values.dtype} values from {low:g} to {high:g}. {RANGE_CURE}"
                )
            self._surveyed[values.dtype] = (0, white)
        return self._surveyed[values.dtype]


class ImageFiles:
    """Decodes on demand. Images of another size are scaled to cover `size`, (height, width), and cropped centrally."""

    def __init__(self, paths: Sequence[str], size: tuple[int, ...], decoder: Decoder) -> None:
        self.paths = paths
        self.size = size
        self._decoder = decoder

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """The images of these rows: uint8, N×3×H×W."""
        # Small images are all interpreter time, which threads only fight over.
        images = _map(self.pixels, [self.paths[row] for row in rows], threaded=min(self.size) > 64)
        return np.array(images, np.uint8).reshape(len(rows), *self.size, 3).transpose(0, 3, 1, 2)

    def pixels(self, path: str) -> np.ndarray:
        """One file's image: uint8, H×W×3."""
        image = self._decoder(path)
        height, width = self.size
        if image.size != (width, height):
            self._decoder.remark(f"are scaled and cropped to {width}×{height} pixels", path)
            image = ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR)
        return np.asarray(image)


def make_pools(splits: Sequence[tuple[Sequence[str], Sequence[int] | None]], reading: Reading) -> list[Pool | None]:
    """A pool for each split's (paths, labels), the test set last. One that is too large for memory is streamed."""
    decoder = Decoder([path for paths, _ in splits for path in paths], reading.pixel_range)
    size = reading.size or decoder.usual_size(splits[0][0])
    skipped = len(splits) - 1 if reading.test_only else 0
    pools: list[Pool | None] = [None] * skipped
    for paths, labels in splits[skipped:]:
        files = ImageFiles(paths, size, decoder)
        classes = None if labels is None else np.array(labels, np.int64)
        if len(paths) * size[0] * size[1] * 3 > MAX_RESIDENT_BYTES:
            pools.append(Pool(files, classes, known_ids=remembered_file_ids(paths)[:, None]))
        else:
            images = torch.from_numpy(np.ascontiguousarray(files[np.arange(len(paths))]))
            pools.append(Pool(images, classes, known_ids=np.stack([sample_ids(images), _file_ids(paths)], axis=1)))
    decoder.report()
    return pools


def remembered_file_ids(paths: Sequence[str]) -> np.ndarray:
    """An int64 digest of each file's bytes. Only the files that have changed since the last call are read."""
    store = cache_path("file-ids", f"{digest(str(Path(os.path.commonpath(paths)).resolve()))}.pt")
    known = {}
    with suppress(OSError, UserError):  # it is only a cache
        known = dict(load_tensors(store).tolist())
    stamps = [short_id(np.array(file_stamp(path), np.uint64)) for path in paths]
    changed = {stamp: path for stamp, path in zip(stamps, paths, strict=True) if stamp not in known}
    known.update(zip(changed, _file_ids(list(changed.values()), threaded=True).tolist(), strict=True))
    ids = [known[stamp] for stamp in stamps]
    if changed:
        save_tensors(torch.tensor([stamps, ids]).T, store)
    return np.array(ids, np.int64)


def _file_ids(paths: Sequence[str], *, threaded: bool = False) -> np.ndarray:
    return np.array(_map(lambda path: short_id(Path(path).read_bytes()), paths, threaded=threaded), np.int64)


def _map[Item](work: Callable[[str], Item], paths: Sequence[str], *, threaded: bool) -> list[Item]:
    workers = min(os.cpu_count() or 1, 16) if threaded else 1
    share = max(1, -(-len(paths) // workers))
    with ThreadPoolExecutor(workers) as threads:
        shares = threads.map(lambda start: list(map(work, paths[start : start + share])), range(0, len(paths), share))
        return [item for each in shares for item in each]


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as file:
            yield file
    except UserError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} is not a readable image: {error}") from error


def _deep_values(file: Image.Image) -> np.ndarray | None:
    """The upright values of an image of more than eight bits, which Pillow would clip in converting them."""
    if file.mode.startswith(("I", "F")):
        values = np.asarray(ImageOps.exif_transpose(file))
        return values.astype(values.dtype.newbyteorder("="))
    if file.mode == "RGB" and any("RGB;16" in str(tile[3]) for tile in getattr(file, "tile", ())):
        return np.asarray(ImageOps.exif_transpose(file)).astype(np.uint16) * 257
    return None
