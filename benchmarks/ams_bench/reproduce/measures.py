"""The figures that an experiment's columns name, taken from a finished run."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

from ams_addon.contract.options import parse_number
from ams_addon.storage.files import write_file
from ams_bench.evaluating.request import EvaluationRequest
from ams_bench.evaluating.targets import evaluate_run
from ams_bench.output.files import check_replaceable
from ams_bench.report import figures
from ams_bench.reproduce.planning import PlannedRun
from ams_bench.reproduce.sequential import sequential_accuracy
from ams_bench.runs.current import TodaysFiles
from ams_bench.runs.folder import Run
from ams_bench.runs.forgetting import load_forgetting

Figures = Sequence[float | None]

ACCURACY_COLUMN = re.compile(r"(?P<checkpoint>best|final)\.(?P<attack>[\w-]+)(?:@(?P<radius>.+))?")


def measure(planned: PlannedRun, columns: Sequence[str], images: int | None) -> Figures:
    """Train the run, and return its figure for each column. Accuracies are percentages on `images` test images."""
    run = planned.train()
    surrogate = planned.surrogate.folder if planned.surrogate else None
    values = _costs(run) | _forgetting(run) | _accuracies(run, columns, images, surrogate)
    if any(column.startswith("sequential") for column in columns):
        values |= {f"sequential{stage}": 100 * row[0] for stage, row in enumerate(sequential_accuracy(run), 1)}
    return [values.get(column) for column in columns]


def write_curves(rows: Mapping[str, Figures], columns: Sequence[str], path: Path) -> None:
    """For the experiments that vary PGD's steps and radius, the chart."""
    matches = [ACCURACY_COLUMN.fullmatch(column) for column in columns]
    if not any(match and match["radius"] for match in matches):
        return
    by_steps = defaultdict(list)
    by_radius = defaultdict(list)
    for label, values in rows.items():
        for match, value in zip(matches, values, strict=True):
            assert match and value is not None
            if match["radius"] is None:
                by_steps[label].append((float(match["attack"].removeprefix("pgd")), value))
            if match["attack"] == "pgd20":
                by_radius[label].append((255 * parse_number(match["radius"] or "8/255"), value))
        by_radius[label].sort()
    title = "Robust accuracy (%)"
    panels = [figures.Panel(title, "steps", by_steps), figures.Panel(title, "radius × 255", by_radius)]
    check_replaceable(path, ["Matplotlib"])
    write_file(path, figures.side_by_side(panels))


def _costs(run: Run) -> dict[str, float]:
    seconds = [line["train_seconds"] for line in run.history]
    bank_bytes = sum(path.stat().st_size for path in run.folder.glob("frozen/*-teacher-*.pt"))
    return {"hours": sum(seconds) / 3600, "epoch_seconds": median(seconds), "bank_mb": bank_bytes / 2**20}


def _forgetting(run: Run) -> dict[str, float]:
    tracked = load_forgetting(run.folder)
    if tracked is None:
        return {}
    stages = {f"stage{number}": share for number, share in enumerate(tracked["matrix"][-1], 1)}
    return {name: 100 * share for name, share in (stages | tracked["scores"]).items()}


def _accuracies(run: Run, columns: Sequence[str], images: int | None, surrogate: Path | None) -> dict[str, float]:
    wanted: dict[tuple[str, str | None], dict[str, str]] = defaultdict(dict)
    for match in filter(None, map(ACCURACY_COLUMN.fullmatch, columns)):
        wanted[match["checkpoint"], match["radius"]][match[0]] = match["attack"]
    files = TodaysFiles()
    values: dict[str, float] = {}
    for (checkpoint, radius), attack_by_column in wanted.items():
        attacks = [attack for attack in attack_by_column.values() if attack != "clean"]
        request = EvaluationRequest(attacks, [checkpoint], images, eps=radius, surrogate=surrogate)
        accuracy = evaluate_run(run, request, files)[0].evaluation.accuracy
        values |= {column: 100 * accuracy[name] for column, name in attack_by_column.items() if name in accuracy}
    return values
