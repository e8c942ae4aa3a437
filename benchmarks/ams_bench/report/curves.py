"""The charts that hold a line for every run. However many there are, only a few get a colour."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import mean
from typing import Any

from ams_bench.report import figures
from ams_bench.report.figures import Panel
from ams_bench.report.summary import RunSummary
from ams_bench.report.trade_off import path_of

_MOST_COLOURS = 6
_TRADE_OFF = "Validation PGD-20 against clean (%)"
_ON_THE_TRADE_OFF = (
    "Robust against clean accuracy, each line follows a run through its epochs to a large dot. "
    "A method that only moves along the others' lines trades one accuracy for the other."
)


@dataclass(frozen=True)
class Curves:
    """`charts` by their titles, and the `legend` that they share: a colour for each label."""

    charts: dict[str, str]
    legend: dict[str, str]
    caption: str = ""


def training(summaries: Sequence[RunSummary]) -> Curves | None:
    """Validation accuracies and the loss by epoch, and the two accuracies against each other."""

    def by_epoch(title: str, key: str, scale: float) -> Panel:
        logs: dict[str, Any] = {summary.name: summary.history for summary in summaries}
        series = {
            name: [(line["epoch"], scale * line[key]) for line in log if key in line] for name, log in logs.items()
        }
        return _panel(title, "epoch", series)

    paths = {each.name: [(100 * point.clean, 100 * point.robust) for point in path_of(each)] for each in summaries}
    panels = [
        by_epoch("Validation PGD-20 accuracy (%)", "val_pgd20", 100),
        by_epoch("Validation clean accuracy (%)", "val_clean", 100),
        _panel(_TRADE_OFF, "clean accuracy", paths),
        by_epoch("Training loss", "loss", 1),
    ]
    repetitions = defaultdict(list)
    for summary in filter(lambda each: each.history, summaries):
        repetitions[summary.setting].append(summary.name)
    return _curves(panels, list(repetitions.values()), _ON_THE_TRADE_OFF if any(paths.values()) else "")


def strength(summaries: Sequence[RunSummary]) -> Curves | None:
    """Accuracy under PGD by its radius and by its steps, for the checkpoints that were measured so."""
    measured: dict[str, dict[str, list[list[float]]]] = {}
    for summary in summaries:
        for result in filter(lambda each: each.curves, summary.results):
            measured.setdefault(f"{summary.name} ({result.checkpoint})", result.curves)

    def by(kind: str) -> Panel:
        series = {name: [(x, 100 * share) for x, share in each[kind]] for name, each in measured.items()}
        return _panel(f"PGD accuracy by {kind} (%)", kind, series)

    return _curves([by("steps"), by("radius")], [[name] for name in measured])


def _panel(title: str, x_label: str, series: Mapping[str, Sequence[Sequence[float]]]) -> Panel:
    return Panel(title, x_label, {name: points for name, points in series.items() if points})


def _curves(panels: Sequence[Panel], groups: list[list[str]], caption: str = "") -> Curves | None:
    """A group of lines shares a colour. Of many groups, those that end highest in the first panel get one."""
    if not groups:
        return None
    ends = {name: points[-1][1] for name, points in panels[0].series.items()}
    if len(groups) > _MOST_COLOURS:
        groups = sorted(groups, key=lambda names: -mean(ends.get(name, 0) for name in names))
    coloured = list(zip(groups, figures.COLOURS[:_MOST_COLOURS], strict=False))
    legend = {_label_of(names): colour for names, colour in coloured}
    others = sum(map(len, groups[_MOST_COLOURS:]))
    if others:
        legend[f"{others} more"] = figures.GREY
    colours = {name: colour for names, colour in coloured for name in names}
    charts = {
        each.title: figures.chart(each, colours, mark_ends=each.title == _TRADE_OFF) for each in panels if each.series
    }
    return Curves(charts, legend, caption)


def _label_of(repetitions: list[str]) -> str:
    first, *others = repetitions
    return f"{first}, and {len(others)} more seed(s)" if others else first
