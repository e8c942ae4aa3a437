"""Images in folders, as desktops leave them."""

import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from ams_addon.training import Pool
from ams_bench.data.cache import digest
from ams_bench.data.dataset import Dataset

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
MAX_RESIDENT_BYTES = 2**31
LARGEST_DEFAULT_SIZE = 224


def _visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX", "@eaDir", "$RECYCLE"))


def image_files(folder: Path) -> list[str]:
    found = []
    for parent, children, names in os.walk(folder):
        children[:] = sorted(filter(_visible, children))
        found += [f"{parent}{os.sep}{n}" for n in sorted(names) if _visible(n) and n.lower().endswith(SUFFIXES)]
    return found


def subfolders(folder: Path) -> list[Path]:
    return sorted(child for child in folder.iterdir() if child.is_dir() and _visible(child.name))


def open_image(path: str) -> Image.Image:
    """Upright RGB, with transparency shown against white, as a viewer would."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file) or file
            if image.mode.startswith("I"):  # Pillow would clip 16-bit values instead of scaling them
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} is not a readable image: {error}") from error


class ImageFiles:
    """Decodes on demand. Images of another size are scaled to cover `size` and cropped at the centre."""

    def __init__(self, paths: Sequence[str], size: tuple[int, int]) -> None:
        self.paths, self.size = paths, size

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        def decode(chunk: np.ndarray) -> list[np.ndarray]:
            return [np.asarray(self.fit(open_image(self.paths[row]))) for row in chunk]

        # Small images are all interpreter time, which threads only fight over.
        workers = min(os.cpu_count() or 1, 16) if min(self.size) > 64 else 1
        with ThreadPoolExecutor(workers) as threads:
            images = [image for chunk in threads.map(decode, np.array_split(rows, workers)) for image in chunk]
        return np.array(images, np.uint8).reshape(len(rows), self.size[1], self.size[0], 3).transpose(0, 3, 1, 2)

    def fit(self, image: Image.Image) -> Image.Image:
        return image if image.size == self.size else ImageOps.fit(image, self.size, Image.Resampling.BILINEAR)

    def identity(self) -> str:
        return digest(self.size, [path.rsplit(os.sep, 2)[1:] for path in self.paths])


def usual_size(paths: Sequence[str], size: int | None) -> tuple[int, int]:
    if size is not None:
        return size, size
    sizes = Counter(open_image(path).size for path in paths[:: max(1, len(paths) // 50)])
    width, height = sizes.most_common(1)[0][0]
    return (width, height) if max(width, height) <= LARGEST_DEFAULT_SIZE else (LARGEST_DEFAULT_SIZE,) * 2


def pool_of(paths: Sequence[str], labels: Sequence[int] | None, size: tuple[int, int]) -> Pool:
    files, classes = ImageFiles(paths, size), None if labels is None else np.array(labels, np.int64)
    if len(paths) * size[0] * size[1] * 3 > MAX_RESIDENT_BYTES:
        return Pool(files, classes)
    images = torch.from_numpy(np.ascontiguousarray(files[np.arange(len(paths))]))
    return Pool(images, None if classes is None else torch.from_numpy(classes))


def labelled_files(folder: Path, classes: Sequence[str]) -> tuple[list[str], list[int]]:
    paths: list[str] = []
    labels: list[int] = []
    numbers = {name: number for number, name in enumerate(classes)}
    for child in subfolders(folder):
        if found := image_files(child):
            if child.name not in numbers:
                raise ValueError(f"{child} is not one of the training set's classes ({', '.join(classes[:10])}, ...).")
            paths += found
            labels += [numbers[child.name]] * len(found)
    if not paths:
        raise ValueError(f"{folder} holds no class folders with images.")
    return paths, labels


def load_folders(root: Path, size: int | None) -> Dataset:
    """`train/CLASS/` with `test/` or `val/`; or `CLASS/` alone; or images with no classes, for pre-training."""
    splits = {child.name.lower(): child for child in subfolders(root)}
    train = splits.get("train", root)
    test = next((splits[name] for name in ("test", "val", "valid", "validation") if name in splits), None)
    classes = [child.name for child in subfolders(train) if image_files(child)]
    if all(name.isdecimal() for name in classes):  # 10 comes after 9
        classes.sort(key=int)
    paths, labels = labelled_files(train, classes) if len(classes) > 1 else (image_files(train), None)
    if not paths:
        raise ValueError(f"{root} holds no images, and no data set in its publisher's layout.")
    shape = usual_size(paths, size)
    tested = pool_of(*labelled_files(test, classes), shape) if labels and test and train != root else None
    return Dataset(pool_of(paths, labels, shape), tested, classes if labels else [])
