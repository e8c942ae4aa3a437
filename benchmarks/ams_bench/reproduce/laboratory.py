"""Turns an experiment's rows into runs, with whatever other runs they depend on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ams_bench.config import Config, make_config
from ams_bench.data import Dataset, load_dataset
from ams_bench.data.cache import digest
from ams_bench.data.generated import load_generated
from ams_bench.recipes import merge, resolve
from ams_bench.reproduce.experiments import Experiment, Row, Scale
from ams_bench.runs import Run
from ams_bench.training import train


@dataclass
class Job:
    config: Config
    dataset: Dataset
    folder: Path
    init: "Job | None" = None
    surrogate: "Job | None" = None

    def with_prerequisites(self) -> Iterator["Job"]:
        yield from filter(None, (self.init, self.surrogate, self))

    def train(self) -> Run:
        return [train(job.config, job.folder, job.dataset) for job in self.with_prerequisites()][-1]


def _paths(entries: Sequence[str]) -> dict[str, Path]:
    """From NAME=PATH. A bare path is CIFAR-10's."""
    pairs = (entry.split("=", 1) if "=" in entry else ("cifar10", entry) for entry in entries)
    return {name: Path(path).expanduser() for name, path in pairs}


class Laboratory:
    def __init__(self, folder: Path, scale: Scale, data: Sequence[str], generated: Sequence[str]) -> None:
        self.folder, self.scale, self.data, self.generated = folder.absolute(), scale, _paths(data), _paths(generated)
        self._loaded: dict[tuple[str | None, int | None], Dataset | OSError] = {}

    def plan(self, row: Row, experiment: Experiment) -> Job:
        """Loads the data too, so that what is missing shows before anything trains."""
        assert row.recipe is not None
        init = self._job(row.init, []) if row.init else None
        job = self._job(row.recipe, [*experiment.assignments, *row.set], init)
        if row.surrogate:
            job.surrogate = self._job(row.surrogate, experiment.assignments, seed=job.config.seed + 1)
        return job

    def _job(self, recipe: str, assignments: list[str], init: Job | None = None, seed: int | None = None) -> Job:
        settings = resolve(recipe, [*assignments, *self.scale.assignments]) | ({} if seed is None else {"seed": seed})
        name = str(settings["dataset"])
        if "generated" in settings and name in self.generated:
            settings = merge(settings, {"generated": {"path": self.generated[name]}})
        config = make_config(settings | {"data": self.data.get(name), "init": init and init.folder})
        dataset = self._dataset(config)
        if config.generated:
            if config.generated.path is None:
                raise ValueError(f"It needs generated images: --generated {name}=FILE")
            load_generated(config.generated.path, config.generated.labels, dataset)
        identity = digest(config.settings() | {"data": dataset.fingerprint, "init": init and init.folder.name})
        return Job(config, dataset, self.folder / f"{recipe}-{identity[:6]}", init)

    def _dataset(self, config: Config) -> Dataset:
        key = (config.dataset, config.image_size)
        if key not in self._loaded:
            try:
                self._loaded[key] = load_dataset(config.dataset, config.data, config.image_size)
            except OSError as error:  # one failed download is enough
                self._loaded[key] = error
        if isinstance(found := self._loaded[key], OSError):
            raise found
        return found
