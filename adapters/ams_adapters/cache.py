"""Where downloads and derived files are kept."""

import os
from pathlib import Path


def cache_path(*names: str) -> Path:
    """A place in `$AMS_CACHE`, or else in `~/.cache/ams-addon`."""
    return Path(os.environ.get("AMS_CACHE") or Path.home() / ".cache" / "ams-addon").joinpath(*names)


def cache_folder(*names: str) -> Path:
    """A folder in the cache, made if it is not there."""
    folder = cache_path(*names)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def file_stamp(path: str | Path) -> tuple[int, ...]:
    """What changes whenever a file does. Unlike mtime, ctime cannot be set back."""
    status = Path(path).stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
