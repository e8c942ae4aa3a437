"""From a name or a path to a data set."""

from pathlib import Path

from ams_bench.data.arrays import load_npz
from ams_bench.data.dataset import Dataset
from ams_bench.data.folders import load_folders
from ams_bench.data.published import download, find_published


def load_dataset(name: str | None, path: Path | None = None, image_size: int | None = None) -> Dataset:
    """The data at `path`, or else the published set `name`, downloaded once."""
    if path is None:
        if name is None:
            raise ValueError("This recipe names no data set. Pass yours with --data.")
        return download(name, image_size)
    if not path.exists():
        raise FileNotFoundError(f"There are no data at {path}.")
    if path.is_file():
        return load_npz(path, image_size)
    return find_published(path, name, image_size) or load_folders(path, image_size)
