"""Where downloads and derived files are kept."""

import hashlib
import json
import os
from pathlib import Path


def cache_folder(*names: str) -> Path:
    folder = Path(os.environ.get("AMS_CACHE") or Path.home() / ".cache" / "ams-addon").joinpath(*names)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]
