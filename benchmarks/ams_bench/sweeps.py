"""Trains and evaluates every cell of a grid, here or on a cluster."""

import itertools
import math
import re
import signal
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from ams_adapters.datasets import Dataset
from ams_addon.contract.errors import UserError, unknown
from ams_addon.storage.digest import digest
from ams_bench.clusters import CLUSTERS, submit
from ams_bench.evaluating.request import EvaluationRequest
from ams_bench.evaluating.targets import evaluate_run
from ams_bench.output.errors import is_mendable, one_line
from ams_bench.output.progress import say, without_notices
from ams_bench.recipes.parsing import Settings, parse_assignment
from ams_bench.recipes.pieces import Recipe, merge
from ams_bench.runs.sources import DataSource
from ams_bench.training.configuring import checked_settings, configure
from ams_bench.training.job import train

MAX_CELLS = 10_000


@dataclass
class SweepJob:
    """One cell of the grid: a run to train in `folder`, and how to evaluate it."""

    folder: Path
    recipe: Recipe
    request: EvaluationRequest

    def __call__(self, loaded: dict[DataSource, Dataset] | None = None) -> str | None:
        """Train and evaluate, with data that may be `loaded` already. Returns the reason for a failure."""
        try:
            config = configure(self.recipe, self.folder)
            run = train(config, self.folder, (loaded or {}).get(DataSource.of(config)))
            if not config.pretrains:
                with without_notices():
                    evaluate_run(run, self.request)
        except Exception as error:  # the other cells go on
            if not is_mendable(error):
                traceback.print_exc()
            say(f"{self.folder.name} failed: {one_line(error)}")
            return one_line(error)
        return None

    def checkpoint(self) -> Any:
        """submitit calls this to requeue a pre-empted job, which then resumes."""
        from submitit.helpers import DelayedSubmission

        # submitit next runs `scontrol requeue`, which must outlive the SIGTERM that it causes. It inherits this.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return DelayedSubmission(self)


def plan(recipe: Recipe, grids: Sequence[str], out: Path, request: EvaluationRequest) -> list[SweepJob]:
    """A job for each combination, with its settings validated before any starts."""
    axes = [_axis(grid) for grid in grids]
    if len({axis[0].partition("=")[0] for axis in axes}) < len(axes):
        raise UserError("Each key can be swept only once. List all its values in one --grid.")
    count = math.prod(map(len, axes))
    if count > MAX_CELLS:
        raise UserError(f"The grid has {count:,} cells, and the limit is {MAX_CELLS:,}.")
    jobs = []
    for choices in itertools.product(*axes):
        jobs.append(SweepJob(out / _folder_name(choices), recipe.with_assignments(choices), request))
        request.threat(checked_settings(jobs[-1].recipe).threat)
    return jobs


def check_data(jobs: Sequence[SweepJob]) -> dict[DataSource, Dataset]:
    """Refuse data that a cell could train on but not be evaluated on. Returns the last data set that it read."""
    configs = [checked_settings(job.recipe) for job in jobs]
    loaded = {}
    for source in dict.fromkeys(DataSource.of(config) for config in configs if not config.pretrains):
        loaded = {source: source.load()}
        loaded[source].test_set()
    return loaded


def run_jobs(jobs: Sequence[SweepJob], out: Path, cluster: str | None, resources: Sequence[str]) -> dict[str, str]:
    """The failures, by cell. `cluster` is submitit's: "slurm", or "local" for subprocesses."""
    if cluster not in (None, *CLUSTERS):
        raise unknown("cluster", cluster, CLUSTERS)
    requested: Settings = reduce(merge, map(parse_assignment, resources), {})
    loaded = check_data(jobs)
    outcomes = [job(loaded) for job in jobs] if cluster is None else submit(jobs, out / "jobs", cluster, requested)
    return {job.folder.name: reason for job, reason in zip(jobs, outcomes, strict=True) if reason}


def _axis(grid: str) -> list[str]:
    """`key=a,b` becomes `key=a` and `key=b`. Commas inside brackets belong to a value."""
    key, equals, text = grid.partition("=")
    values = [value.strip() for value in re.split(r",(?![^\[\]{}]*[\]}])", text) if value.strip()]
    if not equals or not values:
        raise UserError(f"Expected --grid KEY=VALUE,VALUE, not {grid!r}.")
    if key.strip() == "model":
        values = [name for value in values for name in _models(value)]
    return [f"{key.strip()}={value}" for value in dict.fromkeys(values)]


def _models(pattern: str) -> list[str]:
    if not pattern.startswith("timm/") or not set("*?[") & set(pattern):
        return [pattern]
    from ams_adapters.timm import expand  # slow to import

    return [f"timm/{name}" for name in expand(pattern.removeprefix("timm/"))]


def _folder_name(choices: Sequence[str]) -> str:
    exact = "_".join(choices).replace("=timm/", "=timm-")
    safe = re.sub(r"[^\w.=+-]", "-", exact)
    return safe if safe == exact and len(safe) <= 120 else f"{safe[:110]}-{digest([exact])[:6]}"
