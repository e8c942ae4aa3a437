"""A run's folder: what it holds, who may write to it, and how it is read back."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from ams_adapters.weights.ours import Weights, read_weights
from ams_addon.contract.errors import UserError, unknown
from ams_addon.storage.checkpoint import Checkpoint
from ams_addon.storage.digest import file_digest
from ams_addon.storage.files import write_file
from ams_addon.storage.provenance import Provenance
from ams_addon.training import LogLine
from ams_bench.recipes.parsing import read_yaml
from ams_bench.recipes.pieces import merge
from ams_bench.recipes.schema import Config, make_config
from ams_bench.runs.record import RunRecord, from_json, provenance_of, read_json, to_json, write_json

CHECKPOINTS = ("best", "final")
LOG_VERSION = 1
_OUTCOME_FILES = ("best.safetensors", "final.safetensors", "metrics.jsonl", "forgetting.pt")
_DESKTOP_DEBRIS = (".", "Thumbs.db", "desktop.ini")


@dataclass
class Run:
    """A view of one folder. It reads the record once, so open it anew to see another process's changes."""

    folder: Path

    @classmethod
    def open(cls, folder: Path) -> "Run":
        """The run in `folder`, which must hold one."""
        run = cls(folder)
        if not run.exists:
            cure = " It is a Trainer's folder: make a run of it with ams import." if run.has_checkpoint else ""
            raise UserError(f"{folder} is not a run: it has no run.json.{cure}")
        return run

    @property
    def name(self) -> str:
        """The folder's name."""
        return self.folder.resolve().name

    @property
    def exists(self) -> bool:
        """Whether a run has begun here."""
        return (self.folder / "run.json").is_file()

    @property
    def has_checkpoint(self) -> bool:
        """Whether there is a state to resume from."""
        return (self.folder / "checkpoint.pt").exists()

    @cached_property
    def record(self) -> RunRecord:
        """The content of `run.json`."""
        path = self.folder / "run.json"
        return from_json(RunRecord, read_json(path), path)

    @cached_property
    def config(self) -> Config:
        """The settings that it was trained with."""
        if self.record.settings is not None:
            return make_config(self.record.settings)
        return self._version_1_config()

    def provenance(self, without: Iterable[str] = ()) -> Provenance:
        """All that decided its outcome, less the parts or keys `without`."""
        return provenance_of(self.config, self.record.fingerprint, self.record.contents, without)

    @property
    def finished(self) -> bool:
        """Whether its last epoch is done and written out."""
        return bool(self.record.files) if self.record.version > 1 else self.weights_path("final").exists()

    @property
    def checkpoints(self) -> list[str]:
        """Those of "best" and "final" that it should have by now."""
        if self.record.files:
            return [name for name in CHECKPOINTS if self.weights_path(name).name in self.record.files]
        return list(CHECKPOINTS) if self.finished else ["best"]

    @property
    def history(self) -> list[LogLine]:
        """The log so far."""
        path = self.folder / "metrics.jsonl"
        if not path.exists() and path.name not in self.record.files:
            return []
        try:
            lines = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
            in_order = [line["epoch"] for line in lines] == list(range(1, len(lines) + 1))
        except (OSError, ValueError, LookupError, TypeError):
            in_order = False
        if not in_order or self._has_changed(path):
            raise UserError(f"{path} is missing, cut off or altered. {self._restoring_advice()}")
        return lines

    def weights_path(self, checkpoint: str) -> Path:
        """Where the checkpoint "best" or "final" is kept."""
        return self.folder / f"{checkpoint}.safetensors"

    def weights(self, checkpoint: str) -> Weights:
        """That checkpoint, verified to be the very one that this run wrote."""
        if checkpoint not in CHECKPOINTS:
            raise unknown("checkpoint", checkpoint, CHECKPOINTS)
        path = self.weights_path(checkpoint)
        if not path.exists():
            if not self.finished:
                raise UserError(f"{self.folder} has no {checkpoint} checkpoint yet. To go on: {self._train_command()}")
            if checkpoint not in self.checkpoints:
                raise UserError(f"{self.folder} has only the checkpoint {self.checkpoints[0]}.")
            raise UserError(f"{path} is missing. {self._restoring_advice()}")
        try:
            weights = read_weights(path)
        except UserError as error:
            raise UserError(f"{error} Move it away. {self._restoring_advice()}") from error
        is_ours = weights is not None and (weights.run, weights.spec) == (self.record.identity, self.record.network)
        if weights is None or not is_ours or self._has_changed(path):
            raise UserError(f"{path} is not the file that this run wrote. Move it away. {self._restoring_advice()}")
        return replace(weights, classes=self.record.classes)

    def files_to_restore(self) -> list[str]:
        """Of a finished run, the files that are missing, and the log if it is damaged."""
        names = list(self.record.files or _OUTCOME_FILES[:3])
        missing = [name for name in names if not (self.folder / name).exists()]
        try:
            whole_log = len(self.history) == self.config.epochs
        except UserError:
            whole_log = False
        return missing if whole_log or "metrics.jsonl" in missing else [*missing, "metrics.jsonl"]

    def check_usable(self) -> None:
        """Refuse a folder that holds anything but a run, or nothing."""
        if self.folder.exists() and not self.folder.is_dir():
            raise UserError(f"{self.folder} is a file. Choose another --out.")
        if self.exists or not self.folder.exists():
            return
        for path in self.folder.iterdir():
            if not path.name.startswith(_DESKTOP_DEBRIS):
                raise UserError(f"{self.folder} already holds {path.name}, and is not a run. Choose another --out.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A block in which no other process writes this run. The system releases the lock when a process dies."""
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise UserError(f"Another process is training in {self.folder}.") from None
        try:
            yield
        finally:
            lock.release()

    def write_record(self, record: RunRecord) -> None:
        """Write `run.json`, and `config.yaml` unless the user has edited it."""
        copy = self.folder / "config.yaml"
        untouched = not copy.exists() or (self.exists and copy.read_bytes() == _as_yaml(self.record))
        write_json(self.folder / "run.json", to_json(record))
        if untouched:
            write_file(copy, _as_yaml(record))
        self.record = record
        vars(self).pop("config", None)

    def write_history(self, history: Sequence[LogLine]) -> None:
        """Write the whole log."""
        lines = (json.dumps({"version": LOG_VERSION, **line}) + "\n" for line in history)
        write_file(self.folder / "metrics.jsonl", "".join(lines))

    def mark_finished(self) -> None:
        """Record the digests of the files that hold its outcome."""
        if self.record.version > 1:
            paths = [self.folder / name for name in _OUTCOME_FILES]
            self.write_record(replace(self.record, files={p.name: file_digest(p) for p in paths if p.exists()}))

    def _has_changed(self, path: Path) -> bool:
        return path.name in self.record.files and file_digest(path) != self.record.files[path.name]

    def _train_command(self) -> str:
        return f"ams train {self.folder / 'config.yaml'} --out {self.folder}"

    def _restoring_advice(self) -> str:
        if self.record.imported:
            return f"Import {self.record.imported} again, into another folder."
        if not self.has_checkpoint:
            return "The run has no checkpoint.pt to restore it from: put it back, or train anew in another folder."
        return f"This writes it anew from the checkpoint: {self._train_command()}"

    def _version_1_config(self) -> Config:
        """Version 1 kept settings only in `config.yaml`. It never lengthened a step, nor made a test split."""
        path = self.folder / "config.yaml"
        config = make_config(merge(read_yaml(path), {"test_fraction": 0, "attack": {"allow_short": True}}))
        log = self.folder / "metrics.jsonl"
        logged = log.read_bytes().count(b"\n") if log.exists() else 0
        if self.finished and logged and logged != config.epochs and self._checkpoint_epochs() != config.epochs:
            raise UserError(f"{path} was edited: it says {config.epochs} epochs, and the run took {logged}.")
        return config

    def _checkpoint_epochs(self) -> int:
        return len((Checkpoint(self.folder).load() or {}).get("history", ()))


def runs_within(folders: Iterable[Path]) -> dict[str, Run]:
    """The runs in these folders, each a run or a sweep's folder of runs, by names that tell them apart."""
    found: dict[Path, Run] = {}
    for folder in folders:
        inside = [] if Run(folder).exists else sorted(path.parent for path in folder.glob("*/run.json"))
        for each in inside or [folder]:
            found.setdefault(each.resolve(), Run.open(each))
    uses = Counter(run.name for run in found.values())
    return {run.name if uses[run.name] == 1 else str(run.folder): run for run in found.values()}


def _as_yaml(record: RunRecord) -> bytes:
    return yaml.safe_dump(record.settings, sort_keys=False).encode()
