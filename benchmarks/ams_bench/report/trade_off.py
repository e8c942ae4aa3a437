"""Robustness can be bought with clean accuracy, or by stopping early. This says when a gain was no more than that."""

from collections.abc import Sequence
from dataclasses import dataclass

from ams_addon.evaluation.comparison import Comparison
from ams_bench.report.summary import RunSummary


@dataclass(frozen=True)
class Point:
    """An epoch's accuracies on the validation images."""

    epoch: int
    clean: float
    robust: float


def path_of(summary: RunSummary) -> list[Point]:
    """The run's validated epochs, in order."""
    validated = (line for line in summary.history if "val_pgd20" in line)
    return [Point(line["epoch"], line["val_clean"], line["val_pgd20"]) for line in validated]


def point_of(summary: RunSummary, checkpoint: str) -> Point | None:
    """The checkpoint's epoch. None if that was not validated, or the log does not say which epoch was the best."""
    if not summary.history:
        return None
    last = summary.history[-1]
    epoch = last.get("best_epoch") if checkpoint == "best" else last["epoch"]
    return next((point for point in path_of(summary) if point.epoch == epoch), None)


def price_of_the_gain(comparison: Comparison, checkpoint: str) -> str | None:
    """A sentence, if robust accuracy measurably rose and clean accuracy measurably fell."""
    if (comparison.robust.outcome, comparison.clean.outcome) != ("better", "worse"):
        return None
    gain = 100 * comparison.robust.mean
    price = -100 * comparison.clean.mean
    return f"The {checkpoint} checkpoint paid for its {gain:.1f} robust points with {price:.1f} of clean accuracy."


def matched_by_the_baseline(pairs: Sequence[tuple[RunSummary, RunSummary]], checkpoint: str) -> str | None:
    """A sentence, if a run without AMS passed through as good a point. `pairs` are (without, with), by seed."""
    epochs = list(filter(None, (_matching_epoch(*pair, checkpoint) for pair in pairs)))
    if not epochs:
        return None
    when = f"after epoch {epochs[0]}" if len(pairs) == 1 else f"on its way, in {len(epochs)} of {len(pairs)} seeds"
    return f"By validation, the run without AMS was as accurate and as robust as this {checkpoint} checkpoint {when}."


def _matching_epoch(without: RunSummary, with_ams: RunSummary, checkpoint: str) -> int | None:
    reached = point_of(with_ams, checkpoint)
    if reached is None:
        return None
    as_good = (each for each in path_of(without) if each.clean >= reached.clean and each.robust >= reached.robust)
    return next((point.epoch for point in as_good), None)
