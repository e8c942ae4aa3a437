"""The figures that an experiment's columns name, taken from a finished run."""

import base64
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

from ams_adapters.weights import read_weights
from ams_addon.attacks.threat import parse_number
from ams_addon.training.checkpoint import WRITE_ONCE, Checkpoint
from ams_bench.devices import start_device
from ams_bench.evaluating import Protocol, evaluate_run
from ams_bench.forgetting import load_forgetting, sequential_accuracy
from ams_bench.report import figures
from ams_bench.reproduce.laboratory import Job
from ams_bench.runs import Run, read_json, write_json

ACCURACY = re.compile(r"(best|final)\.([\w-]+)(?:@(.+))?")  # checkpoint, attack, and a radius other than the run's


def measure(job: Job, columns: Sequence[str], images: int | None) -> list[float | None]:
    run = job.train()
    values = _costs(run) | _forgetting(run) | _accuracies(run, job, columns, images)
    if any(column.startswith("sequential") for column in columns):
        values |= _sequential(run)
    return [values.get(column) for column in columns]


def _costs(run: Run) -> dict[str, float]:
    seconds = [line["train_seconds"] for line in run.history]
    bank_bytes = sum(path.stat().st_size for path in run.folder.glob("frozen/ams-teacher-*.pt"))
    return {"hours": sum(seconds) / 3600, "epoch_seconds": median(seconds), "bank_mb": bank_bytes / 2**20}


def _forgetting(run: Run) -> dict[str, float]:
    if (tracked := load_forgetting(run.folder)) is None:
        return {}
    stages = {f"stage{number}": share for number, share in enumerate(tracked["matrix"][-1], 1)}
    return {name: 100 * share for name, share in (stages | tracked["scores"]).items()}


def _accuracies(run: Run, job: Job, columns: Sequence[str], images: int | None) -> dict[str, float]:
    wanted = defaultdict(list)
    for match in filter(None, map(ACCURACY.fullmatch, columns)):
        wanted[match[1], match[3]].append(match)
    values: dict[str, float] = {}
    surrogate = job.surrogate.folder if job.surrogate else None
    for (checkpoint, radius), matches in wanted.items():
        attacks = [match[2] for match in matches if match[2] != "clean"]
        protocol = Protocol(attacks, [checkpoint], images, eps=radius, surrogate=surrogate)
        accuracy = evaluate_run(run, protocol, job.dataset)[0].evaluation.accuracy
        values |= {match[0]: 100 * accuracy[match[2]] for match in matches if match[2] in accuracy}
    return values


def _sequential(run: Run) -> dict[str, float]:
    if not (path := run.folder / "sequential.json").exists():
        state, spec = Checkpoint(run.folder).load(), read_weights(run.weights("final"))[1]
        assert state is not None and spec is not None
        sets = list(state["parts"]["forgetting"][WRITE_ONCE].values())
        epochs = max(1, run.config.epochs // len(sets))
        write_json(path, {"matrix": sequential_accuracy(spec.build, sets, epochs, start_device())})
    return {f"sequential{stage}": 100 * row[0] for stage, row in enumerate(read_json(path)["matrix"], 1)}


def write_curves(rows: Mapping[str, Sequence[float | None]], columns: Sequence[str], path: Path) -> None:
    """For the experiments that vary PGD's steps and radius, the chart."""
    matches = [ACCURACY.fullmatch(column) for column in columns]
    if not any(match and match[3] for match in matches):
        return
    by_steps: dict[str, list[tuple[float, float]]] = defaultdict(list)
    by_radius: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for label, values in rows.items():
        for match, value in zip(matches, values, strict=True):
            assert match and value is not None
            if match[3] is None:
                by_steps[label].append((float(match[2].removeprefix("pgd")), value))
            if match[2] == "pgd20":
                by_radius[label] = sorted([*by_radius[label], (255 * parse_number(match[3] or "8/255"), value)])
    chart = figures.lines(
        [("Robust accuracy (%)", "steps", by_steps), ("Robust accuracy (%)", "radius × 255", by_radius)]
    )
    path.write_bytes(base64.b64decode(chart.partition(",")[2]))
