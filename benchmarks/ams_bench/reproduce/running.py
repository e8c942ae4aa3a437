"""Runs an experiment's rows, and tabulates our figures beside the paper's."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ams_addon.runtime import ranks
from ams_bench.output.errors import MENDABLE, one_line
from ams_bench.output.progress import duration, say
from ams_bench.output.tables import Cell, Table, check_table_path
from ams_bench.report.page import check_report_path, write_report
from ams_bench.reproduce.cost import evaluation_seconds, training_seconds
from ams_bench.reproduce.experiments import Experiment, Scale
from ams_bench.reproduce.measures import Figures, measure, write_curves
from ams_bench.reproduce.planning import PlannedRun, Planner

_SIGNATURE = ("measure", "paper", "ours")


def reproduce(experiment: Experiment, planner: Planner, out: Path, *, only_estimate: bool = False) -> int:
    """Returns the number of rows that could not run. Experiments share their runs, which resume."""
    say(f"{experiment.name}: {experiment.title}")
    stem = out / experiment.name
    check_table_path(stem.with_suffix(".csv"), _SIGNATURE)
    check_report_path(stem.with_suffix(".html"))
    scale = planner.scale
    columns = [scale.column(column) for column in experiment.columns]
    failed: set[str] = set()
    planned: dict[str, PlannedRun] = {}
    for row in filter(lambda each: each.recipe, experiment.rows):
        with _noting_failure(row.label, failed):
            planned[row.label] = planner.plan(row, experiment)
    training = duration(training_seconds(planned.values()))
    evaluation = duration(evaluation_seconds(planned.values(), columns, scale.images))
    say(f"Rough cost here: {training} of training left, and up to {evaluation} of evaluation.")
    if only_estimate:
        return len(failed)

    figures: dict[str, Figures] = {}
    for label, run in planned.items():
        with _noting_failure(label, failed):
            figures[label] = measure(run, columns, scale.images)
    table = _table(experiment, figures, scale)
    say(table.plain())
    if "select=test" in experiment.assignments:
        say("As in the paper, best checkpoints are selected on the test set.")
    if ranks.rank() == 0 and figures:
        table.save(stem.with_suffix(".csv"))
        write_curves(figures, columns, stem.with_suffix(".svg"))
        write_report([planned[label].folder for label in figures], stem.with_suffix(".html"))
        say(f"Wrote {stem}.csv and .html")
    return len(failed)


@contextmanager
def _noting_failure(label: str, failed: set[str]) -> Iterator[None]:
    try:
        yield
    except MENDABLE as error:
        failed.add(label)
        say(f"{label} cannot run: {one_line(error)}")


def _table(experiment: Experiment, figures: Mapping[str, Figures], scale: Scale) -> Table:
    rows: list[list[Cell]] = []
    for row in experiment.rows:
        missing = "quoted only" if row.recipe is None else "failed"
        for position, column in enumerate(experiment.columns):
            ours: Cell = figures[row.label][position] if row.label in figures else missing
            rows.append([row.label, column, row.printed(position), *(["not run"] if scale.reduced else []), ours])
    header = ["row", "measure", "paper", "ours", *([f"ours, reduced ({scale})"] if scale.reduced else [])]
    return Table(header, rows, _SIGNATURE)
