"""The table over seeds: a row for each setting, with mean ± standard deviation and the gain from AMS."""

from collections.abc import Hashable, Sequence
from statistics import fmean, stdev
from typing import Any

from ams_addon.attacks.threat import format_radius
from ams_addon.methods import AMSPart
from ams_bench.output.tables import Cell, Table
from ams_bench.report.accuracy import SIGNATURE, figure_columns, percentages
from ams_bench.report.summary import RunSummary
from ams_bench.report.trade_off import point_of
from ams_bench.report.verdict import Verdict
from ams_bench.runs.results import Result
from ams_bench.runs.sources import DataSource

Member = tuple[RunSummary, Result]


def has_repetitions(summaries: Sequence[RunSummary]) -> bool:
    """Whether any two runs differ only in their seed."""
    repetitions = {(summary.setting, summary.run.config.seed) for summary in summaries}
    return len(repetitions) > len({setting for setting, _ in repetitions})


def table_over_seeds(summaries: Sequence[RunSummary], verdicts: Sequence[Verdict]) -> Table:
    """Runs share a row if they differ only in their seed, are equally finished, and faced the same evaluation."""
    groups: dict[Hashable, dict[int, Member]] = {}
    for summary in summaries:
        for checkpoint, result in summary.leading_results.items():
            key = (summary.setting, checkpoint, summary.run.finished, result.setting, tuple(result.evaluation.attacks))
            groups.setdefault(key, {}).setdefault(summary.run.config.seed, (summary, result))  # a copy is no seed
    members = [list(group.values()) for group in groups.values()]
    described = {summary.setting: _described(summary) for summary in summaries}
    keys = _swept_keys(list(described.values()))
    columns = figure_columns(result for group in members for _, result in group)

    rows: list[list[Cell]] = []
    for group in sorted(members, key=lambda group: _sort_key(described[group[0][0].setting], keys)):
        summary, result = group[0]
        figures = zip(*(percentages(each, columns) for _, each in group), strict=True)
        notes = dict.fromkeys(note for _, each in group for note in each.notes())
        setting = [_as_text(key, described[summary.setting].get(key)) for key in keys]
        context: list[Cell] = [str(result.evaluation.threat), result.evaluation.images, ", ".join(notes)]
        held_out = [_held_out_accuracy(*member) for member in group]
        accuracies = map(_mean_and_sd, [held_out, *figures])
        rows.append([*setting, result.checkpoint, len(group), *accuracies, *_gain(group, verdicts), *context])
    measures = ["held-out pgd20", *columns, "gain from AMS", "95% interval"]
    header = [*keys, "checkpoint", "seeds", *measures, "threat", "images", "note"]
    return _without_empty_columns(Table(header, rows, SIGNATURE))


def _described(summary: RunSummary) -> dict[str, Any]:
    """All that could tell its row from another, the most telling first."""
    config = summary.run.config
    settings = summary.provenance.settings | {"model": summary.run.record.network.name, "method": summary.method}
    if summary.run.record.imported:
        settings = {key: settings[key] for key in ("model", "method")}
    elif config.options(AMSPart.key) is not None:  # then its weight is the column that shows it
        settings["method"] = summary.method.removesuffix(f" + {AMSPart.key}")
    if not summary.run.record.imported:
        settings.setdefault(f"{AMSPart.key}.weight", 0)
    first = {
        key: settings[key] for key in ("model", "method", f"{AMSPart.key}.weight", "norm", "eps") if key in settings
    }
    paths = {
        "data": str(DataSource.of(config)),
        "init": config.init,
        "generated.path": config.generated and config.generated.path,
    }
    rest = {key: value for key, value in settings.items() if key not in ("seed", "parts")}
    return first | rest | paths | {"run": summary.name}


def _swept_keys(settings: Sequence[dict[str, Any]]) -> list[str]:
    """The keys that tell the settings apart. One that only follows from others, as a model's optimiser does, is not."""

    def distinct(keys: Sequence[str]) -> int:
        return len({tuple(str(each.get(key)) for key in keys) for each in settings})

    in_order = dict.fromkeys(key for each in settings for key in each if key != "run")
    chosen: list[str] = []
    for key in (*in_order, "run"):
        if distinct([*chosen, key]) > distinct(chosen):
            chosen.append(key)
    return chosen or ["method"]


def _sort_key(setting: dict[str, Any], keys: Sequence[str]) -> list[tuple[str, float]]:
    values = (setting.get(key) for key in keys)
    return [("", value) if isinstance(value, int | float) else (str(value), 0) for value in values]


def _as_text(key: str, value: Any) -> str:
    if isinstance(value, float):
        return format_radius(value) if key in ("eps", "attack.step_size") else f"{value:g}"
    return "none" if value is None else str(value)


def _held_out_accuracy(summary: RunSummary, result: Result) -> float | None:
    """In percent, under the threat of the row: the figure by which to choose a setting."""
    config = summary.run.config
    point = point_of(summary, result.checkpoint)
    if point is None or config.select != "held-out" or config.threat != result.evaluation.threat:
        return None
    return 100 * point.robust


def _mean_and_sd(figures: Sequence[float | None]) -> Cell:
    known = [figure for figure in figures if figure is not None]
    if len(known) < len(figures):
        return None
    return f"{fmean(known):.2f} ± {stdev(known):.2f}" if len(known) > 1 else known[0]


def _gain(group: Sequence[Member], verdicts: Sequence[Verdict]) -> list[Cell]:
    """That of the verdict on these very runs and results."""
    runs = {summary for summary, _ in group}
    result = group[0][1]
    for verdict in verdicts:
        row = verdict.rows.get(result.checkpoint)
        if verdict.is_about_ams and set(verdict.judged) == runs and row is not None and row.setting == result.setting:
            gain = row.comparison.robust
            return [100 * gain.mean, f"({100 * gain.low:.2f}, {100 * gain.high:.2f})"]
    return [None, None]


def _without_empty_columns(table: Table) -> Table:
    kept = [
        column
        for column, name in enumerate(table.header)
        if name in SIGNATURE or any(row[column] not in (None, "") for row in table.rows)
    ]
    return Table(
        [table.header[column] for column in kept], [[row[column] for column in kept] for row in table.rows], SIGNATURE
    )
