"""Assembles the report's page."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

import ams_addon
from ams_adapters.robustbench.result import Example
from ams_addon.training import Acceleration
from ams_bench import leaderboard
from ams_bench.forgetting import load_forgetting
from ams_bench.progress import duration
from ams_bench.report import figures
from ams_bench.report.summary import RunSummary, summarise, table_of
from ams_bench.report.verdict import Verdict, verdicts
from ams_bench.runs import write_text
from ams_bench.tables import Table

_CURVES = {"val_pgd20": "Validation PGD-20 accuracy (%)", "val_clean": "Validation clean accuracy (%)"}
_EMBEDDED_RUNS = 4  # t-SNE takes seconds a run


def write_report(
    folders: Sequence[Path], out: Path, failures: Mapping[str, str] | None = None
) -> tuple[Table, list[Verdict]]:
    """Write the page, or for a .csv, .md or .tex `out` its table alone."""
    if out.suffix.lower() not in (".html", ".htm", ".csv", ".md", ".tex"):
        raise ValueError(f"A report is written as .html, or its table as .csv, .md or .tex, not as {out.name}.")
    summaries = summarise(folders)
    table, judged = table_of(summaries), verdicts(summaries)
    if not out.suffix.lower().startswith(".htm"):
        table.save(out)
        return table, judged
    environment = jinja2.Environment(loader=jinja2.PackageLoader("ams_bench", "report"), autoescape=True)
    page = environment.get_template("page.html").render(
        version=ams_addon.__version__,
        verdicts=judged,
        failures=failures or {},
        table=table.formatted() if table.rows else None,
        downloads={suffix: figures.data_uri(text.encode(), "text/plain") for suffix, text in table.files().items()},
        attacks={k: v for each in summaries for r in each.shown.values() for k, v in r.evaluation.attacks.items()},
        training=_training_curves(summaries),
        strength=_strength_curves(summaries),
        runs=[_details(summary, embed=position < _EMBEDDED_RUNS) for position, summary in enumerate(summaries)],
        credit=leaderboard.CREDIT,
    )
    write_text(out, page)
    return table, judged


def _training_curves(summaries: Sequence[RunSummary]) -> str | None:
    def series(key: str, scale: float) -> figures.Series:
        return {s.name: [(line["epoch"], scale * line[key]) for line in s.history if key in line] for s in summaries}

    panels = [(title, "epoch", series(key, 100)) for key, title in _CURVES.items()]
    panels = [panel for panel in (*panels, ("Training loss", "epoch", series("loss", 1))) if any(panel[2].values())]
    return figures.lines(panels) if panels else None


def _strength_curves(summaries: Sequence[RunSummary]) -> str | None:
    curves = {f"{s.name} ({name})": r.curves for s in summaries for name, r in s.shown.items() if r.curves}
    panels = [
        (f"PGD accuracy by {kind} (%)", kind, {name: [(x, 100 * y) for x, y in c[kind]] for name, c in curves.items()})
        for kind in ("radius", "steps")
    ]
    return figures.lines(panels) if curves else None


def _details(summary: RunSummary, embed: bool) -> dict[str, Any]:
    config, record, history = summary.run.config, summary.run.record, summary.history
    classes = record["classes"]
    details: dict[str, Any] = {
        "name": summary.name,
        "facts": [
            summary.method,
            record["network"]["name"],
            f"{record['train_images']:,} images",
            f"{config.epochs} epochs",
            f"seed {config.seed}",
            f"{duration(sum(line['train_seconds'] for line in history))} on {record['device']}",
            Acceleration(**record["acceleration"]),
        ],
        "remarks": summary.remarks(),
        "standing": summary.standing(),
        "charts": [],
    }
    if summary.results:
        evaluation = next(iter(summary.shown.values())).evaluation
        accuracies = (evaluation.per_class(flags) for flags in (evaluation.correct["clean"], evaluation.survivors))
        details["charts"].append(("Accuracy per class", figures.per_class(classes, *accuracies)))
        details["examples"] = [_example(example, classes) for example in evaluation.examples]
    if any("teacher_share" in line for line in history):
        details["charts"].append(("Each teacher's share of the weight", figures.teacher_shares(history)))
    if (tracked := load_forgetting(summary.run.folder)) is not None:
        outputs = [(logits.numpy(), labels.numpy()) for logits, labels in tracked["stage_outputs"]]
        details["forgetting"] = tracked | {
            "embedding": figures.embedding(outputs) if embed else None,
            "forgotten": [
                {
                    "image": figures.picture((each["image"] * 255).round().byte().numpy()),
                    "label": classes[each["label"]],
                    "chart": figures.forgotten(classes, each["label"], each["probabilities"].numpy()),
                }
                for each in tracked["forgotten"][:2]
            ],
        }
    return details


def _example(example: Example, classes: list[str]) -> dict[str, Any]:
    clean, adversarial = example.images()
    change = adversarial.astype(float) - clean
    magnified = (127.5 + 127.5 * change / max(np.abs(change).max(), 1)).astype(np.uint8)
    pictures = [figures.picture(pixels) for pixels in (clean, magnified, adversarial)]
    return {"pictures": pictures, "label": classes[example.label], "predicted": classes[example.predicted]}
