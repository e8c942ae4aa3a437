"""Turns an experiment's rows into runs, with whatever other runs they depend on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ams_adapters.datasets import Dataset, load_generated
from ams_adapters.networks import ModelSpec
from ams_addon.contract.errors import UserError
from ams_addon.storage.digest import digest
from ams_bench.recipes.pieces import Recipe, read_recipe
from ams_bench.recipes.schema import Config
from ams_bench.reproduce.experiments import Experiment, Row, Scale
from ams_bench.runs.folder import Run
from ams_bench.runs.record import provenance_of
from ams_bench.runs.sources import DataSource
from ams_bench.training.configuring import configure
from ams_bench.training.job import train


@dataclass
class PlannedRun:
    """A run that an experiment needs, and those that it needs in turn."""

    config: Config
    dataset: Dataset
    folder: Path
    init: "PlannedRun | None" = None
    surrogate: "PlannedRun | None" = None

    @property
    def model(self) -> str:
        """Its network's name, which may be that of its `init`."""
        return self.init.model if self.init else str(self.config.model)

    def with_prerequisites(self) -> Iterator["PlannedRun"]:
        """In the order in which they must be trained."""
        yield from filter(None, (self.init, self.surrogate, self))

    def train(self) -> Run:
        """Train or resume its prerequisites, and then this run."""
        runs = [train(each.config, each.folder, each.dataset) for each in self.with_prerequisites()]
        return runs[-1]


class Planner:
    """Plans runs in `folder`, which experiments share. `data` and `generated` are the command's NAME=PATH entries."""

    def __init__(self, folder: Path, scale: Scale, data: Sequence[str], generated: Sequence[str]) -> None:
        self.scale = scale
        self._folder = folder.absolute()
        self._data = _paths_by_name(data)
        self._generated = _paths_by_name(generated)
        self._loaded: dict[DataSource, Dataset | OSError] = {}

    def plan(self, row: Row, experiment: Experiment) -> PlannedRun:
        """The row's run. It loads the data too, so that what is missing shows before anything trains."""
        assert row.recipe is not None
        init = self._plan(row.init, []) if row.init else None
        run = self._plan(row.recipe, [*experiment.assignments, *row.set], init)
        if row.surrogate:
            run.surrogate = self._plan(row.surrogate, experiment.assignments, seed=run.config.seed + 1)
        return run

    def _plan(
        self, name: str, assignments: list[str], init: PlannedRun | None = None, seed: int | None = None
    ) -> PlannedRun:
        recipe = self._with_paths(read_recipe(name, [*assignments, *self.scale.assignments]), init)
        if seed is not None:
            recipe = recipe.with_values({"seed": seed})
        init_network = ModelSpec(init.model) if init else None
        config = configure(recipe, init_network=init_network)
        dataset = self._dataset(DataSource.of(config))
        contents = {"generated images": _generated_digest(config, dataset)}

        for path in sorted(self._folder.glob(f"{name}-??????/run.json")):  # its record, not its name, says what it is
            run = Run(path.parent)
            resumed = configure(recipe, run.folder, init_network)
            differences = run.provenance().differences(provenance_of(resumed, dataset.fingerprint, contents))
            if not differences and _name_of(run.config.init) == _name_of(config.init):
                return PlannedRun(resumed, dataset, run.folder, init)
        identity = digest(config.deciding_settings(), dataset.fingerprint, contents, _name_of(config.init))
        return PlannedRun(config, dataset, self._folder / f"{name}-{identity[:6]}", init)

    def _with_paths(self, recipe: Recipe, init: PlannedRun | None) -> Recipe:
        settings = recipe.settings()
        dataset = str(settings["dataset"])
        if settings.get("generated") is not None and dataset in self._generated:
            recipe = recipe.with_values({"generated": {"path": self._generated[dataset]}})
        return recipe.with_values({"data": self._data.get(dataset), "init": init.folder if init else None})

    def _dataset(self, source: DataSource) -> Dataset:
        if source not in self._loaded:
            try:
                self._loaded[source] = source.load()
            except OSError as error:  # one failed download is enough
                self._loaded[source] = error
        found = self._loaded[source]
        if isinstance(found, OSError):
            raise found
        return found


def _generated_digest(config: Config, dataset: Dataset) -> str | None:
    if config.generated is None:
        return None
    if config.generated.path is None:
        raise UserError(f"It needs generated images: --generated {config.dataset}=FILE")
    return digest(load_generated(config.generated.path, dataset, config.generated.labels).digests("generated"))


def _name_of(folder: Path | None) -> str | None:
    return None if folder is None else folder.name


def _paths_by_name(entries: Sequence[str]) -> dict[str, Path]:
    """A bare path is CIFAR-10's."""
    pairs = (entry.split("=", 1) if "=" in entry else ("cifar10", entry) for entry in entries)
    return {name: Path(path).expanduser() for name, path in pairs}
