"""A run's folder: what it holds, who may write to it, and how it is read back."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from ams_addon.training.checkpoint import atomic_write, check_version
from ams_bench.config import Config, differences, make_config
from ams_bench.recipes.parsing import read_yaml

RUN_VERSION = 1


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps({"version": RUN_VERSION, **content}) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    check_version(content.get("version") if isinstance(content, dict) else None, RUN_VERSION, path)
    return content


@dataclass
class Run:
    folder: Path

    @classmethod
    def open(cls, folder: Path) -> "Run":
        if not (folder / "run.json").is_file():
            raise FileNotFoundError(f"{folder} is not a run: it has no run.json.")
        return cls(folder)

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    @cached_property
    def config(self) -> Config:
        return make_config(read_yaml(self.folder / "config.yaml"))

    @cached_property
    def record(self) -> dict[str, Any]:
        """What the run found and chose: the data's fingerprint, the held-out rows, the acceleration."""
        return read_json(self.folder / "run.json")

    @property
    def history(self) -> list[dict[str, Any]]:
        path = self.folder / "metrics.jsonl"
        return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()] if path.exists() else []

    @property
    def finished(self) -> bool:
        return (self.folder / "final.safetensors").exists()

    def weights(self, checkpoint: str) -> Path:
        if not (path := self.folder / f"{checkpoint}.safetensors").exists():
            raise FileNotFoundError(f"{self.folder} has no {checkpoint} checkpoint yet. Finish `ams train` first.")
        return path

    def check_accepts(self, config: Config) -> None:
        """Refuse a folder that holds anything but a run of this very configuration."""
        if (self.folder / "config.yaml").exists() and (self.folder / "run.json").exists():
            if changes := differences(self.config.settings(), config.settings()):
                listed = "; ".join(f"{key} was {old}, now {new}" for key, (old, new) in changes.items())
                raise ValueError(f"{self.folder} holds a run with other settings ({listed}). Choose another --out.")
        elif (self.folder / "run.json").exists():  # killed between the two files, unless it is someone else's
            read_json(self.folder / "run.json")
        elif self.folder.exists() and (strays := [p.name for p in self.folder.iterdir() if not _is_debris(p)]):
            raise ValueError(f"{self.folder} already holds {strays[0]}, and is not a run. Choose another --out.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder / ".lock", timeout=0)  # the system releases it when a process dies
        try:
            lock.acquire()
        except Timeout:
            raise OSError(f"Another process is training in {self.folder}.") from None
        try:
            yield
        finally:
            lock.release()

    def begin(self, config: Config, record: dict[str, Any]) -> None:
        write_json(self.folder / "run.json", record)
        write_text(self.folder / "config.yaml", yaml.safe_dump(config.settings(), sort_keys=False))
        for cached in ("config", "record"):
            vars(self).pop(cached, None)

    def write_history(self, history: list[dict[str, Any]]) -> None:
        lines = (json.dumps({"version": RUN_VERSION, **record}) + "\n" for record in history)
        write_text(self.folder / "metrics.jsonl", "".join(lines))


def _is_debris(path: Path) -> bool:
    """What a desktop leaves, or a run that was killed before its configuration was written."""
    return path.name.startswith(".") or path.name == "Thumbs.db" or path.suffix == ".partial"
