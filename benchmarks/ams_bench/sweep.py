"""`ams sweep`: trains and evaluates every cell of a grid, here or on a cluster."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from ams_bench.config import make_config
from ams_bench.data import load_dataset
from ams_bench.data.cache import digest
from ams_bench.evaluating import Protocol, evaluate_run
from ams_bench.failures import one_line
from ams_bench.progress import say
from ams_bench.recipes import merge, resolve
from ams_bench.recipes.parsing import Settings, parse_assignment
from ams_bench.training import train

MAX_CELLS = 10_000
_WARM_COSINE = {"schedule": {"kind": "cosine", "warmup": 0.1, "per_step": True}, "clipping": {}}
# Without BatchNorm, the paper's SGD at 0.1 leaves most networks at chance.
_WITHOUT_BATCHNORM = {
    "optimizer": {"name": "adamw", "lr": 5e-4, "weight_decay": 0.05, "decay_norms": False}
} | _WARM_COSINE


@dataclass
class Cell:
    folder: Path
    settings: Settings
    protocol: Protocol

    def __call__(self) -> str | None:
        """Train and evaluate. Returns the reason for a failure."""
        try:
            config = make_config(self.settings)
            dataset = load_dataset(config.dataset, config.data, config.image_size)
            run = train(config, self.folder, dataset)
            if not config.pretrains:
                evaluate_run(run, self.protocol, dataset)
        except Exception as error:
            say(f"{self.folder.name} failed: {one_line(error)}")
            return one_line(error)
        return None

    def checkpoint(self) -> Any:
        """submitit calls this to requeue a pre-empted job, which then resumes."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def family_defaults(model: str) -> Settings:
    """Optimiser settings for a timm model, from what it is built of."""
    import timm
    import torch

    with torch.device("meta"):
        layers = [type(module).__name__ for module in timm.create_model(model.removeprefix("timm/")).modules()]
    batch_normalised = any("BatchNorm" in name for name in layers) and not any("Attention" in name for name in layers)
    return {} if batch_normalised else _WITHOUT_BATCHNORM


def _axis(grid: str) -> list[str]:
    """`key=a,b` becomes `key=a` and `key=b`. Commas inside brackets belong to a value."""
    key, equals, text = grid.partition("=")
    values = [value.strip() for value in re.split(r",(?![^\[\]{}]*[\]}])", text) if value.strip()]
    if not equals or not values:
        raise ValueError(f"Expected --grid KEY=VALUE,VALUE, not {grid!r}.")
    if key.strip() == "model":
        values = [name for value in values for name in _models(value)]
    return [f"{key.strip()}={value}" for value in dict.fromkeys(values)]


def _models(pattern: str) -> list[str]:
    if not pattern.startswith("timm/") or not set("*?[") & set(pattern):
        return [pattern]
    from ams_adapters.timm import expand

    return [f"timm/{name}" for name in expand(pattern.removeprefix("timm/"))]


def _folder_name(choices: Sequence[str]) -> str:
    exact = "_".join(choices).replace("=timm/", "=timm-")
    safe = re.sub(r"[^\w.=+-]", "-", exact)
    return safe if safe == exact and len(safe) <= 120 else f"{safe[:110]}-{digest(exact)[:6]}"


def plan(recipe: str, grids: Sequence[str], assignments: Sequence[str], out: Path, protocol: Protocol) -> list[Cell]:
    """Every cell, validated before any of them starts."""
    axes = [_axis(grid) for grid in grids]
    if len({axis[0].partition("=")[0] for axis in axes}) < len(axes):
        raise ValueError("Each key can be swept only once. List all its values in one --grid.")
    if (count := reduce(lambda total, axis: total * len(axis), axes, 1)) > MAX_CELLS:
        raise ValueError(f"The grid has {count:,} cells, and the limit is {MAX_CELLS:,}.")
    base, cells = resolve(recipe), []
    announced: set[str] = set()
    for choices in itertools.product(*axes):
        chosen: Settings = reduce(merge, map(parse_assignment, [*assignments, *choices]), {})
        settings = merge(base, chosen)
        model = make_config(settings).model or ""
        if model.startswith("timm/") and "optimizer" not in base and "name" not in (chosen.get("optimizer") or {}):
            defaults = family_defaults(model)
            settings = merge(merge(defaults, base), chosen)
            if defaults and model not in announced:
                announced.add(model)
                say(f"{model} trains with AdamW, warm-up and clipping. --set optimizer.name=sgd keeps the recipe's.")
        cells.append(Cell(out / _folder_name(choices), settings, protocol))
    return cells


def run_cells(cells: Sequence[Cell], out: Path, cluster: str | None, resources: Sequence[str]) -> dict[str, str]:
    """The failures, by cell. `cluster` is submitit's: "slurm", or "local" for subprocesses."""
    if cluster is None:
        outcomes = [cell() for cell in cells]
    else:
        import submitit

        if cluster not in ("slurm", "local"):
            raise ValueError(f"--cluster is slurm or local, not {cluster!r}.")
        try:
            executor = submitit.AutoExecutor(out / "jobs", cluster=cluster)
            defaults: Settings = {"timeout_min": 24 * 60, "gpus_per_node": int(cluster == "slurm")}
            executor.update_parameters(**reduce(merge, map(parse_assignment, resources), defaults))
        except (RuntimeError, NameError) as error:
            raise ValueError(f"Cannot submit to {cluster}: {error}") from error
        jobs = executor.submit_array(list(cells))
        say(f"Submitted {len(jobs)} job(s). Their logs are in {out / 'jobs'}.")
        outcomes = [one_line(crash) if (crash := job.exception()) else job.result() for job in jobs]
    return {cell.folder.name: reason for cell, reason in zip(cells, outcomes, strict=True) if reason}
