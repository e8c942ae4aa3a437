"""The report's pictures, as data URIs."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import LogLocator, MaxNLocator
from PIL import Image

from ams_addon.training import LogLine
from ams_bench.output.tables import printable

COLOURS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #555555 #882255 #999933 #332288".split()
GREY = "#c8ccd2"
_PALE_BLUE = "#b9d7ea"
_STYLE: Any = {
    "text.parse_math": False,  # a dollar sign in a run's name is not TeX
    "svg.fonttype": "none",
    "svg.hashsalt": "ams",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(linestyle=["-", "--", ":"]) * cycler(color=COLOURS),
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Panel:
    """One chart of lines. `series` holds each line's points (x, y) by its name."""

    title: str
    x_label: str
    series: Mapping[str, Sequence[Sequence[float]]]


def data_uri(content: bytes, media_type: str) -> str:
    """`content` as a link that holds it."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def side_by_side(panels: Sequence[Panel], *, log_x: bool = False) -> str:
    """Panels of the same series, with one legend, as the text of an SVG file."""
    with _figure(len(panels), width=2 + 4 * len(panels), height=3.2) as (figure, axes):
        for axis, panel in zip(axes, panels, strict=True):
            for name, points in panel.series.items():
                axis.plot(*np.reshape(points, (-1, 2)).T, marker="o", markersize=4, label=_label(name))
            _label_axes(axis, panel)
            if log_x:
                _make_logarithmic(axis)
        axes[-1].legend()
        return _svg_text(figure)


def chart(panel: Panel, colours: Mapping[str, str], *, mark_ends: bool = False) -> str:
    """One panel, narrow enough for a phone, without a legend. A line that has no colour is grey, behind the others."""
    with _figure(1, width=3.5, height=2.8) as (figure, (axis,)):
        for name, points in panel.series.items():
            is_short = len(points) < 25 and name in colours
            (line,) = axis.plot(*np.reshape(points, (-1, 2)).T, "-", marker="." if is_short else None, markersize=4)
            line.set(
                color=colours.get(name, GREY), zorder=2 + (name in colours), linewidth=0.7 + 0.6 * (name in colours)
            )
            if mark_ends:
                axis.scatter(*points[-1], s=40, color=line.get_color(), zorder=line.get_zorder())
        _label_axes(axis, panel)
        return _svg(figure)


def teacher_shares(history: Sequence[LogLine]) -> str | None:
    """Each teacher's share of the weight by epoch, if the log has those."""
    # In a version 1 log, LwF's list of teachers may stand in the place of AMS's.
    taught = [line for line in history if len(line.get("teacher_share", ())) == len(line.get("teacher_epochs", ())) > 0]
    if not taught:
        return None
    shares = [dict(zip(line["teacher_epochs"], line["teacher_share"], strict=True)) for line in taught]
    teachers = sorted({teacher for each in shares for teacher in each})
    heights = [[100 * each.get(teacher, 0) for each in [*shares, shares[-1]]] for teacher in teachers]
    edges = np.array([*(line["epoch"] for line in taught), taught[-1]["epoch"] + 1]) - 0.5
    with _figure(1, width=3.5, height=2.8) as (figure, (axis,)):
        scale = matplotlib.cm.ScalarMappable(matplotlib.colors.Normalize(0, teachers[-1]), "viridis")
        axis.stackplot(edges, heights, colors=scale.to_rgba(np.array(teachers)), step="post", linestyle="-")
        axis.set(title="Teachers' shares of the weight (%)", xlabel="epoch", ylim=(0, 100), xlim=edges[[0, -1]])
        axis.xaxis.set_major_locator(MaxNLocator(integer=True))
        figure.colorbar(scale, ax=axis, label="snapshot's epoch", ticks=MaxNLocator(integer=True))
        return _svg(figure)


def per_class(classes: Sequence[str], clean: np.ndarray, robust: np.ndarray) -> str:
    """Each class's clean and robust accuracy: as named bars, or for many classes in order of robustness."""
    layers = ((100 * clean, _PALE_BLUE), (100 * robust, COLOURS[0]))
    with _figure(1, width=3.5, height=2.8) as (figure, (axis,)):
        if len(classes) <= 20:
            handles = [axis.bar(range(len(heights)), heights, color=colour) for heights, colour in layers]
            axis.set_xticks(range(len(classes)), [_label(name)[:14] for name in classes], rotation=35, ha="right")
        else:
            order = np.argsort(robust)
            handles = [axis.stairs(heights[order], fill=True, color=colour) for heights, colour in layers]
            axis.set_xlabel("classes, least robust first")
        axis.set(title="Accuracy per class (%)", ylim=(0, 100))
        figure.legend(handles, ["clean", "robust"], loc="outside lower center", ncols=2)
        return _svg(figure)


def forgotten(classes: Sequence[str], label: int, probabilities: np.ndarray) -> str:
    """One example's class probabilities, [stages, classes], with the true class marked."""
    shown = np.union1d(np.argsort(-probabilities.max(0))[:10], [label])
    colours = ["#882255" if each == label else "#e69f00" for each in shown]
    with _figure(len(probabilities), width=9, height=1.5) as (figure, axes):
        for stage, (axis, row) in enumerate(zip(axes, probabilities, strict=True), 1):
            axis.bar(range(len(shown)), row[shown], color=colours)
            predicted = _label(classes[row.argmax()])[:14]
            axis.set(title=f"stage {stage}: {predicted}", xticks=[], ylim=(0, probabilities.max()))
        return _svg(figure)


def embedding(stages: Sequence[tuple[np.ndarray, np.ndarray]]) -> str | None:
    """One t-SNE of all stages' (outputs, labels), a panel each, so that their drift shows."""
    from sklearn.manifold import TSNE  # slow to import

    outputs = np.concatenate([each for each, _ in stages])
    if len(outputs) < 10:
        return None
    points = TSNE(perplexity=min(30, len(outputs) / 4), random_state=0, init="random").fit_transform(outputs)
    pieces = np.split(points, np.cumsum([len(labels) for _, labels in stages])[:-1])
    with _figure(len(stages), height=2.2) as (figure, axes):
        for stage, (axis, piece, (_, labels)) in enumerate(zip(axes, pieces, stages, strict=True), 1):
            axis.scatter(*points.T, s=3, c="#e6e6e6", linewidths=0, rasterized=True)
            axis.scatter(*piece.T, s=6, c=[COLOURS[label % len(COLOURS)] for label in labels], linewidths=0)
            axis.set_title(f"stage {stage}")
            axis.set_axis_off()
        return _svg(figure)


def picture(pixels: np.ndarray) -> str:
    """From uint8 C×H×W."""
    output = io.BytesIO()
    Image.fromarray(pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels[0]).save(output, "PNG")
    return data_uri(output.getvalue(), "image/png")


@contextmanager
def _figure(panels: int, *, width: float = 10.5, height: float = 3.0) -> Iterator[tuple[Figure, Any]]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure, figure.subplots(1, panels, squeeze=False)[0]


def _label_axes(axis: Any, panel: Panel) -> None:
    axis.set(title=panel.title, xlabel=panel.x_label)
    axis.grid(alpha=0.25)
    if panel.x_label == "epoch":
        axis.xaxis.set_major_locator(MaxNLocator(integer=True))


def _make_logarithmic(axis: Any) -> None:
    axis.set(xscale="log")
    axis.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.xaxis.set_major_formatter("{x:,g}")  # the default is TeX, which is switched off
    axis.xaxis.set_minor_formatter("")


def _svg(figure: Figure) -> str:
    return data_uri(_svg_text(figure).encode(), "image/svg+xml")


def _svg_text(figure: Figure) -> str:
    output = io.StringIO()
    figure.savefig(output, format="svg", metadata={"Date": None})
    return output.getvalue()


def _label(text: str) -> str:
    return printable(text if len(text) <= 48 else f"{text[:20]}…{text[-27:]}")
