"""`ams reproduce`: runs a paper's table, and sets our figures beside the printed ones."""

from collections.abc import Sequence
from pathlib import Path

from ams_addon.training import ranks
from ams_bench.failures import EXPECTED, one_line
from ams_bench.progress import duration, say
from ams_bench.report import write_report
from ams_bench.reproduce.cost import estimated_seconds
from ams_bench.reproduce.experiments import Experiment, Scale, listing
from ams_bench.reproduce.laboratory import Job, Laboratory
from ams_bench.reproduce.measures import measure, write_curves
from ams_bench.tables import Cell, Table

__all__ = ["Scale", "listing", "reproduce"]


def reproduce(
    name: str, out: Path, scale: Scale, data: Sequence[str], generated: Sequence[str], only: str, estimate: bool
) -> int:
    """Returns the number of rows that could not run. Experiments share their runs, which resume."""
    experiment, laboratory = Experiment.named(name), Laboratory(out / "runs", scale, data, generated)
    if not (rows := [row for row in experiment.rows if only.lower() in row.label.lower()]):
        raise ValueError(f"No row of {experiment.name} has {only!r} in its label.")
    say(f"{experiment.name}: {experiment.title}")
    jobs: dict[str, Job] = {}
    failed: set[str] = set()

    def fail(label: str, error: Exception) -> None:
        failed.add(label)
        say(f"{label} cannot run: {one_line(error)}")

    for row in (row for row in rows if row.recipe):
        try:
            jobs[row.label] = laboratory.plan(row, experiment)
        except EXPECTED as error:
            fail(row.label, error)
    columns = [scale.column(column) for column in experiment.columns]
    training, evaluation = estimated_seconds(list(jobs.values()), columns, scale.images)
    say(f"Rough cost here: {duration(training)} of training left, and up to {duration(evaluation)} of evaluation.")
    if estimate:
        return len(failed)

    figures: dict[str, list[float | None]] = {}
    for label, job in jobs.items():
        try:
            figures[label] = measure(job, columns, scale.images)
        except EXPECTED as error:
            fail(label, error)

    lines: list[list[Cell]] = []
    for row in rows:
        missing = "quoted only" if row.recipe is None else "failed"
        for position, column in enumerate(experiment.columns):
            ours: Cell = figures[row.label][position] if row.label in figures else missing
            lines.append([row.label, column, row.printed(position), *(["not run", ours] if scale.reduced else [ours])])
    table = Table(["row", "measure", "paper", "ours", *([f"ours, reduced ({scale})"] if scale.reduced else [])], lines)
    say(table.plain())
    if "select=test" in experiment.assignments:
        say("As in the paper, best checkpoints are selected on the test set.")
    if ranks.rank() == 0 and figures:
        table.save(out / f"{experiment.name}.csv")
        write_curves(figures, columns, out / f"{experiment.name}.svg")
        write_report([jobs[label].folder for label in figures], out / f"{experiment.name}.html")
        say(f"Wrote {out / experiment.name}.csv and .html")
    return len(failed)
