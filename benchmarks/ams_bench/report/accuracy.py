"""The table of accuracies: a row for each run, checkpoint and setting."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ams_addon.evaluation.statistics import is_imbalanced, wilson_interval
from ams_bench.output.tables import Cell, Table
from ams_bench.runs.results import Result, Setting

SIGNATURE = ("checkpoint", "worst case")
_BALANCED = {"balanced clean": "clean", "balanced worst case": "worst case"}


def accuracy_table(results_by_run: Mapping[str, Sequence[Result]]) -> Table:
    """Percentages, with best minus final wherever both faced the same attacks."""
    columns = figure_columns(result for results in results_by_run.values() for result in results)
    rows: list[list[Cell]] = []
    for name, results in results_by_run.items():
        by_setting: dict[Setting, list[Result]] = {}
        for result in results:
            by_setting.setdefault(result.setting, []).append(result)
        for group in by_setting.values():
            group.sort(key=lambda result: result.checkpoint)
            rows += [[name, result.checkpoint, *percentages(result, columns), *_context(result)] for result in group]
            if len(group) == 2:
                rows.append([name, "best - final", *_gaps(*group, columns=columns), None, None, None, None])
    return Table(["run", "checkpoint", *columns, "95% interval", "threat", "images", "note"], rows, SIGNATURE)


def figure_columns(results: Iterable[Result]) -> list[str]:
    """Each attack that any of them faced, the balanced accuracies if any test set needs them, and the worst case."""
    evaluations = [result.evaluation for result in results]
    attacks = dict.fromkeys(name for evaluation in evaluations for name in evaluation.correct)
    needs_balance = any(is_imbalanced(np.array(evaluation.labels)) for evaluation in evaluations)
    return [*attacks, *(_BALANCED if needs_balance else ()), "worst case"]


def percentages(result: Result, columns: Sequence[str]) -> list[float | None]:
    """Its figure for each column. It has no worst case without an attack, nor where a stronger one is known."""
    evaluation = result.evaluation
    shares = evaluation.accuracy | {"worst case": evaluation.worst_case}
    shares |= {column: evaluation.balanced_accuracy[name] for column, name in _BALANCED.items()}
    if not _has_worst_case(result):
        shares = {column: share for column, share in shares.items() if not column.endswith("worst case")}
    return [100 * shares[column] if column in shares else None for column in columns]


def curve_tables(results: Sequence[Result]) -> list[Table]:
    """For the results of one evaluation, a table for each curve that it measured."""
    tables = []
    for kind in results[0].curves:
        points_by_row = zip(*(result.curves[kind] for result in results), strict=True)
        rows: list[list[Cell]] = [[f"{row[0][0]:.4g}", *(100 * share for _, share in row)] for row in points_by_row]
        tables.append(Table([kind, *(result.checkpoint for result in results)], rows))
    return tables


def _has_worst_case(result: Result) -> bool:
    return bool(result.evaluation.attacks) and not result.outdone


def _context(result: Result) -> list[Cell]:
    evaluation = result.evaluation
    low, high = wilson_interval(evaluation.worst_case, evaluation.images)
    interval = f"{100 * low:.1f} to {100 * high:.1f}" if _has_worst_case(result) else None
    return [interval, str(evaluation.threat), evaluation.images, ", ".join(result.notes())]


def _gaps(*pair: Result, columns: Sequence[str]) -> list[float | None]:
    best, final = pair
    same_attacks = best.evaluation.attacks.keys() == final.evaluation.attacks.keys()
    gaps: list[float | None] = []
    for column, first, second in zip(columns, percentages(best, columns), percentages(final, columns), strict=True):
        comparable = same_attacks or not column.endswith("worst case")
        gaps.append(first - second if comparable and first is not None and second is not None else None)
    return gaps
