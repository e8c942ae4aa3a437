"""Data sets: the published ones, `.npz` files, folders of images, and generated images."""

from pathlib import Path

from ams_adapters.extras import needs_extra
from ams_addon.contract.errors import UserError

with needs_extra("all"):
    from ams_adapters.datasets.dataset import Dataset, Layout, PixelRange, Reading
    from ams_adapters.datasets.folders import load_folders
    from ams_adapters.datasets.generated.loading import load_generated
    from ams_adapters.datasets.npz import load_npz
    from ams_adapters.datasets.published import download, find_published

__all__ = ["Dataset", "load_dataset", "load_generated"]


def load_dataset(
    name: str | None = None,
    path: str | Path | None = None,
    image_size: int | tuple[int, int] | None = None,
    *,
    layout: Layout | None = None,
    pixel_range: PixelRange | None = None,
    test_only: bool = False,
) -> Dataset:
    """The data at `path`, or else the published set `name`, downloaded once.

    Args:
        name: "cifar10", "cifar100", "svhn", "stl10", "mnist", "tinyimagenet" or "digits".
        path: a publisher's folder, a tree of class folders, or an `.npz` file.
        image_size: the side, or (height, width), to bring the images to.
        layout: settles what a folder's subfolders are, "splits" or "classes". "signals" keeps arrays as they are.
        pixel_range: the values that stand for black and white, in images of more than eight bits.
        test_only: where there is a test set, the training images need not be decoded, and `train` may be None.

    Example:
        x, y = load_dataset(path="pets").test_set().read()
    """
    size = (image_size, image_size) if isinstance(image_size, int) else image_size
    reading = Reading(size, layout, pixel_range, test_only)
    if path is None:
        if name is None:
            raise UserError("No data set is named. Pass yours with --data.")
        return download(name, reading)
    path = Path(path).expanduser()
    if not path.exists():
        raise UserError(f"There are no data at {path}.")
    if path.is_file():
        return load_npz(path, reading)
    return find_published(path, name, reading) or load_folders(path, reading)
