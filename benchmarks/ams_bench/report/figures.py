"""The report's pictures, as data URIs."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator
from PIL import Image

from ams_bench.tables import printable

Series = Mapping[str, Sequence[Sequence[float]]]
_COLOURS = [
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#555555",
    "#882255",
    "#999933",
    "#332288",
]
_STYLE: Any = {
    "text.parse_math": False,  # a dollar sign in a run's name is not TeX
    "svg.fonttype": "none",
    "svg.hashsalt": "ams",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(linestyle=["-", "--", ":"]) * cycler(color=_COLOURS),
    "legend.frameon": False,
}


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


@contextmanager
def _panels(count: int, width: float = 10.5, height: float = 3.0) -> Iterator[tuple[Figure, Any]]:
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure, figure.subplots(1, count, squeeze=False)[0]


def _svg(figure: Figure) -> str:
    output = io.BytesIO()
    figure.savefig(output, format="svg", metadata={"Date": None})
    return data_uri(output.getvalue(), "image/svg+xml")


def _label(text: str) -> str:
    return printable(text if len(text) <= 48 else f"{text[:20]}…{text[-27:]}")


def lines(panels: Sequence[tuple[str, str, Series]]) -> str:
    """For each (title, x label, points by name), a chart. A name has one colour throughout."""
    names = list(dict.fromkeys(name for _, _, series in panels for name in series))
    with _panels(len(panels), height=2.9 + 0.18 * (len(names) // 3)) as (figure, axes):
        for axis, (title, x_label, series) in zip(axes, panels, strict=True):
            points = [np.reshape(series.get(name, []), (-1, 2)) for name in names]
            handles = [axis.plot(*each.T, marker="." if len(each) < 25 else None)[0] for each in points]
            axis.set(title=title, xlabel=x_label)
            axis.grid(alpha=0.25)
            if x_label == "epoch":
                axis.xaxis.set_major_locator(MaxNLocator(integer=True))
        figure.legend(handles, list(map(_label, names)), loc="outside lower center", ncols=min(len(names), 3))
        return _svg(figure)


def teacher_shares(history: Sequence[dict[str, Any]]) -> str:
    taught = [line for line in history if "teacher_share" in line]
    shares = [dict(zip(line["teacher_epochs"], line["teacher_share"], strict=True)) for line in taught]
    teachers, epochs = sorted({teacher for each in shares for teacher in each}), [line["epoch"] for line in taught]
    with _panels(1, 5.2, 2.6) as (figure, (axis,)):
        heights = [[100 * each.get(teacher, 0) for each in [*shares, shares[-1]]] for teacher in teachers]
        scale = matplotlib.cm.ScalarMappable(matplotlib.colors.Normalize(0, teachers[-1]), "viridis")
        edges = np.array([*epochs, epochs[-1] + 1]) - 0.5
        axis.stackplot(edges, heights, colors=scale.to_rgba(np.array(teachers)), step="post", linestyle="-")
        axis.set(title="Each teacher's share of the weight (%)", xlabel="epoch", ylim=(0, 100), xlim=edges[[0, -1]])
        axis.xaxis.set_major_locator(MaxNLocator(integer=True))
        figure.colorbar(scale, ax=axis, label="snapshot's epoch", ticks=MaxNLocator(integer=True))
        return _svg(figure)


def per_class(classes: Sequence[str], clean: np.ndarray, robust: np.ndarray) -> str:
    with _panels(1, 5.2, 2.6) as (figure, (axis,)):
        if len(classes) <= 20:
            handles = [
                axis.bar(range(len(clean)), 100 * clean, color="#b9d7ea"),
                axis.bar(range(len(clean)), 100 * robust),
            ]
            axis.set_xticks(range(len(classes)), [_label(name)[:14] for name in classes], rotation=35, ha="right")
        else:
            order = np.argsort(robust)
            handles = [axis.stairs(100 * v[order], fill=True, color=c) for v, c in ((clean, "#b9d7ea"), (robust, "C0"))]
            axis.set_xlabel("classes, least robust first")
        axis.set(title="Accuracy per class (%)", ylim=(0, 100))
        figure.legend(handles, ["clean", "robust"], loc="outside right center")
        return _svg(figure)


def forgotten(classes: Sequence[str], label: int, probabilities: np.ndarray) -> str:
    """One example's class probabilities after each stage, with the true class marked."""
    shown = np.union1d(np.argsort(-probabilities.max(0))[:10], [label])
    with _panels(len(probabilities), 9, 1.5) as (figure, axes):
        for stage, (axis, row) in enumerate(zip(axes, probabilities, strict=True), 1):
            axis.bar(range(len(shown)), row[shown], color=["#882255" if each == label else "#e69f00" for each in shown])
            axis.set(
                title=f"stage {stage}: {_label(classes[row.argmax()])[:14]}", xticks=[], ylim=(0, probabilities.max())
            )
        return _svg(figure)


def embedding(stages: Sequence[tuple[np.ndarray, np.ndarray]]) -> str | None:
    """One t-SNE of all stages' (outputs, labels), a panel each, so that their drift shows."""
    from sklearn.manifold import TSNE

    outputs = np.concatenate([each for each, _ in stages])
    if len(outputs) < 10:
        return None
    points = TSNE(perplexity=min(30, len(outputs) / 4), random_state=0, init="random").fit_transform(outputs)
    pieces = np.split(points, np.cumsum([len(labels) for _, labels in stages])[:-1])
    with _panels(len(stages), height=2.2) as (figure, axes):
        for stage, (axis, piece, (_, labels)) in enumerate(zip(axes, pieces, stages, strict=True), 1):
            axis.scatter(*points.T, s=3, c="#e6e6e6", linewidths=0, rasterized=True)
            axis.scatter(*piece.T, s=6, c=[_COLOURS[label % 10] for label in labels], linewidths=0)
            axis.set_title(f"stage {stage}")
            axis.set_axis_off()
        return _svg(figure)


def picture(pixels: np.ndarray) -> str:
    """From uint8 C×H×W."""
    output = io.BytesIO()
    Image.fromarray(pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels[0]).save(output, "PNG")
    return data_uri(output.getvalue(), "image/png")
