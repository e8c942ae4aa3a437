"""A tree of image folders: which are splits, and which are classes."""

import logging
from collections.abc import Sequence
from pathlib import Path

from ams_adapters.datasets.classes import canonical, in_order, positions
from ams_adapters.datasets.dataset import Dataset, Layout, Reading, split_named
from ams_adapters.datasets.images import all_files, image_files, is_image, listing, make_pools
from ams_addon.contract.errors import UserError, listed

logger = logging.getLogger("ams")

_LAYOUT_CURE = "If they are classes, say so: --set layout=classes, or --layout classes."
_PICTURES_NOT_READ = (".heic", ".heif", ".jxl", ".dcm", ".svg", ".npy", ".raw", ".cr2", ".nef", ".dng", ".exr", ".psd")


def load_folders(root: Path, reading: Reading) -> Dataset:
    """`train/CLASS/` with `test/` or `val/`; or `CLASS/` alone; or images with no classes, for pre-training."""
    top = _inside_wrappers(root)
    splits = _find_splits(top, reading.layout)
    train_folder = splits.get("train") if splits else top
    test_folder = splits.get("test") or splits.get("val")

    classes = in_order(folder.name for folder in class_folders(train_folder or test_folder or top))
    files: dict[str, tuple[Sequence[str], Sequence[int] | None]] = {}
    if train_folder is not None and len(classes) < 2:
        classes = []
        files["train"] = (image_files(train_folder), None)
    elif train_folder is not None:
        files["train"] = labelled_files(train_folder, classes)
    if test_folder is not None and not class_folders(test_folder):  # a competition's test images have no labels
        test_folder = splits.get("val")
    if classes and test_folder is not None and class_folders(test_folder):
        files["test"] = labelled_files(test_folder, classes)
    if not files or not all(paths for paths, _ in files.values()):
        raise UserError(f"{root} holds no images that we can read, and no data set in its publisher's layout.")

    report_unused(root, [path for paths, _ in files.values() for path in paths])
    pools = dict(zip(files, make_pools(list(files.values()), reading), strict=True))
    return Dataset(pools.get("train"), pools.get("test"), classes, unsplit=not splits)


def class_folders(folder: Path) -> list[Path]:
    """The subfolders that hold images. One that holds only pictures in a format that we cannot read is refused."""
    found = []
    for child in listing(folder)[0]:
        if _holds_images(child):
            found.append(child)
            continue
        unread = [file for file in all_files(child) if file.lower().endswith(_PICTURES_NOT_READ)]
        if unread:
            raise UserError(
                f"{child} holds {len(unread)} {Path(unread[0]).suffix} file(s). Convert them to PNG or JPEG."
            )
    return found


def labelled_files(folder: Path, classes: Sequence[str]) -> tuple[list[str], list[int]]:
    """The images in the class folders of `folder`, and the position of each one's class."""
    children = class_folders(folder)
    if not children:
        raise UserError(f"{folder} holds no class folders with images.")
    paths: list[str] = []
    labels: list[int] = []
    numbers = positions([child.name for child in children], classes, str(folder), "the training set")
    for child, number in zip(children, numbers, strict=True):
        images = image_files(child)
        paths += images
        labels += [number] * len(images)
    return paths, labels


def report_unused(root: Path, used: Sequence[str]) -> None:
    """Log how many of the files under `root` are not among those `used`."""
    taken = set(used)
    unused = [file for file in all_files(root) if file not in taken]
    images = list(filter(is_image, unused))
    others = [file for file in unused if not is_image(file)]
    for files, kind in ((images, "image(s) outside the class folders in use"), (others, "file(s) of other kinds")):
        if files:
            places = dict.fromkeys(
                str(Path(file).relative_to(root).with_name(f"*{Path(file).suffix}")) for file in files
            )
            logger.warning("%s: skipped %d %s: %s.", root, len(files), kind, listed(places, 3))


def _holds_images(folder: Path) -> bool:
    subfolders, files = listing(folder)
    return any(map(is_image, files)) or any(map(_holds_images, subfolders))


def _inside_wrappers(root: Path) -> Path:
    """Unpacking an archive often leaves the data inside one more folder."""
    children = class_folders(root)
    is_wrapper = len(children) == 1 and not any(map(is_image, listing(root)[1])) and not split_named(children[0].name)
    return _inside_wrappers(children[0]) if is_wrapper else root


def _find_splits(root: Path, layout: Layout | None) -> dict[str, Path]:
    """The folder of each split, or none if the subfolders are classes. A class may well be called "train"."""
    if layout == "classes":
        return {}
    children = class_folders(root)
    named = [child for child in children if split_named(child.name)]
    others = [child for child in children if child not in named]
    inner = {child: {canonical(each.name) for each in listing(child)[0]} for child in children}
    with_classes = [child for child in named if len(inner[child]) > 1]
    if layout is None and others:
        if not with_classes:
            _refuse_unknown_splits(root, inner)
            return {}
        if len(with_classes) == 1:
            raise UserError(
                f"{root} holds {with_classes[0].name}/ beside {listed(child.name for child in others)}. If it is a "
                f"split, say so: --set layout=splits, or --layout splits. {_LAYOUT_CURE}"
            )
    splits: dict[str, Path] = {}
    for child in named:
        split = str(split_named(child.name))
        if split in splits:
            raise UserError(f"{root} holds both {splits[split].name}/ and {child.name}/. Keep one. {_LAYOUT_CURE}")
        splits[split] = child / child.name if inner[child] == {child.name} else child
    if layout == "splits" and not splits:
        raise UserError(f"{root} has no folder named train, test or val.")
    return splits


def _refuse_unknown_splits(root: Path, inner: dict[Path, set[str]]) -> None:
    """Folders that all hold the same subfolders are more likely splits than classes."""
    if len(inner) > 1 and len(set.intersection(*inner.values())) > 1:
        raise UserError(
            f"{listed(child.name for child in inner)} in {root} all hold the same subfolders. If they are splits, "
            f"rename them train and test. {_LAYOUT_CURE}"
        )
