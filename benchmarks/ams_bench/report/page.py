"""Assembles the report, and renders its page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

import ams_addon
from ams_adapters.robustbench import leaderboard
from ams_addon.contract.errors import UserError
from ams_addon.evaluation.result import Example
from ams_addon.runtime import ranks
from ams_addon.storage.files import write_file
from ams_bench.output.files import check_replaceable
from ams_bench.output.progress import duration, say
from ams_bench.output.tables import SUFFIXES, Table, check_table_path
from ams_bench.report import curves, figures
from ams_bench.report.accuracy import SIGNATURE, accuracy_table
from ams_bench.report.pairing import verdicts
from ams_bench.report.seeds import has_repetitions, table_over_seeds
from ams_bench.report.summary import RunSummary, summarise
from ams_bench.report.verdict import Verdict
from ams_bench.runs.folder import Run
from ams_bench.runs.forgetting import ForgettingRecord, load_forgetting

_PAGE_SUFFIXES = (".html", ".htm")
_PAGE_SIGNATURE = ["<title>Did AMS help?</title>"]
_UNFOLDED_RUNS = 4
_EMBEDDED_RUNS = 4  # t-SNE takes seconds a run


@dataclass
class Report:
    """Runs, the verdicts on them and their tables. `over_seeds` is for a sweep, or runs that differ in their seed."""

    summaries: list[RunSummary]
    verdicts: list[Verdict]
    per_run: Table
    over_seeds: Table | None

    @property
    def table(self) -> Table:
        """The one that leads."""
        return self.over_seeds or self.per_run

    def __str__(self) -> str:
        table = self.table.plain() if self.table.rows else "No test results yet: run `ams eval`."
        left_out = "\n".join(f"{each.name}: {remark}" for each in self.summaries for remark in each.current.remarks)
        return "\n\n".join(filter(None, [table, left_out, *map(str, self.verdicts)]))


def check_report_path(out: Path) -> None:
    """Refuse, before the work starts, a path where the report could not be written."""
    if out.suffix.lower() in _PAGE_SUFFIXES:
        check_replaceable(out, _PAGE_SIGNATURE)
    elif out.suffix.lower() in SUFFIXES:
        check_table_path(out, SIGNATURE)
    else:
        raise UserError(f"A report is written as .html, or its table as .csv, .md or .tex, not as {out.name}.")


def write_report(
    folders: Sequence[Path],
    out: Path,
    *,
    failures: Mapping[str, str] | None = None,
    against: Path | None = None,
    over_seeds: bool | None = None,
) -> Report:
    """Write the page, or for a .csv, .md or .tex `out` its table alone.

    Args:
        folders: runs, or sweeps' folders of runs.
        out: the file to write.
        failures: reasons, by the name of a run that could not be made.
        against: a run with which every other is compared.
        over_seeds: lead with a row for each setting. By default, for a sweep's folder or for several seeds.
    """
    check_report_path(out)
    summaries = summarise([*filter(None, [against]), *folders])
    judged = verdicts(summaries, against)
    if over_seeds is None:
        over_seeds = has_repetitions(summaries) or not all(Run(folder).exists for folder in folders)
    each_run = accuracy_table({summary.name: summary.results for summary in summaries})
    report = Report(summaries, judged, each_run, table_over_seeds(summaries, judged) if over_seeds else None)
    if out.suffix.lower() in _PAGE_SUFFIXES:
        write_file(out, _render(report, failures or {}))
    else:
        report.table.save(out)
    return report


def show_report(folders: Sequence[Path], out: Path, **options: Any) -> None:
    """`write_report` on the first rank, and print its table and verdicts."""
    if ranks.rank() == 0:
        say(f"{write_report(folders, out, **options)}\n\nWrote {out}")


def _render(report: Report, failures: Mapping[str, str]) -> str:
    summaries = report.summaries
    tables = {"over seeds": report.over_seeds, "of each run": report.per_run}
    evaluations = [result.evaluation for summary in summaries for result in summary.results]
    environment = jinja2.Environment(loader=jinja2.PackageLoader("ams_bench", "report"), autoescape=True)
    return environment.get_template("page.html").render(
        version=ams_addon.__version__,
        verdicts=report.verdicts,
        failures=failures,
        tables={title: _table(table) for title, table in tables.items() if table is not None and table.rows},
        attacks=list(dict.fromkeys(attack for evaluation in evaluations for attack in evaluation.attacks.items())),
        curves={"Training": curves.training(summaries), "Stronger attacks": curves.strength(summaries)},
        unfolded=len(summaries) <= _UNFOLDED_RUNS,
        runs=[_details(summary, embed=position < _EMBEDDED_RUNS) for position, summary in enumerate(summaries)],
        credit=leaderboard.CREDIT,
    )


def _table(table: Table) -> dict[str, Any]:
    downloads = {suffix: figures.data_uri(text.encode(), "text/plain") for suffix, text in table.files().items()}
    return {"lines": table.formatted(), "left": table.left_aligned(), "downloads": downloads}


def _details(summary: RunSummary, *, embed: bool) -> dict[str, Any]:
    classes = summary.run.record.classes
    charts = {}
    examples = []
    if summary.results:
        result = next(iter(summary.leading_results.values()))
        evaluation = result.evaluation
        names = classes if result.source is None else list(result.source.classes)
        clean = evaluation.per_class(evaluation.correct["clean"])
        charts["Accuracy per class"] = figures.per_class(names, clean, evaluation.per_class(evaluation.survivors))
        examples = [_example(example, names) for example in evaluation.examples]
    shares = figures.teacher_shares(summary.history)
    if shares is not None:
        charts["Each teacher's share of the weight"] = shares
    tracked = load_forgetting(summary.run.folder)
    return {
        "name": summary.name,
        "facts": _facts(summary),
        "remarks": summary.remarks(),
        "standing": summary.standing(),
        "charts": charts,
        "examples": examples,
        "forgetting": tracked and _forgetting(tracked, classes, embed=embed),
    }


def _facts(summary: RunSummary) -> list[str]:
    record = summary.run.record
    config = summary.run.config
    if record.imported:
        return [summary.method, record.network.name]
    seconds = sum(line["train_seconds"] for line in summary.history)
    return [
        summary.method,
        record.network.name,
        f"{record.train_images:,} images",
        f"{config.epochs} epochs",
        f"seed {config.seed}",
        f"{duration(seconds)} on {record.device}",
        str(record.acceleration),
    ]


def _forgetting(tracked: ForgettingRecord, classes: list[str], *, embed: bool) -> dict[str, Any]:
    outputs = [(logits.numpy(), labels.numpy()) for logits, labels in tracked["stage_outputs"]]
    forgotten = [
        {
            "image": figures.picture((each["image"] * 255).round().byte().numpy()),
            "label": classes[each["label"]],
            "chart": figures.forgotten(classes, each["label"], each["probabilities"].numpy()),
        }
        for each in tracked["forgotten"][:2]
        if each["image"].ndim == 3
    ]
    return {**tracked, "embedding": figures.embedding(outputs) if embed else None, "forgotten": forgotten}


def _example(example: Example, classes: list[str]) -> dict[str, Any]:
    clean, adversarial = example.images()
    change = adversarial.astype(float) - clean
    magnified = (127.5 + 127.5 * change / max(np.abs(change).max(), 1)).astype(np.uint8)
    pictures = [figures.picture(pixels) for pixels in (clean, magnified, adversarial)]
    return {"pictures": pictures, "label": classes[example.label], "predicted": classes[example.predicted]}
