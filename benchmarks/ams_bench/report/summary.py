"""What a report knows about each run, and the table of accuracies."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ams_adapters.robustbench.result import wilson_interval
from ams_addon.attacks.threat import format_radius
from ams_bench import leaderboard
from ams_bench.config import PARTS
from ams_bench.results import StoredResult, stored_results
from ams_bench.runs import Run
from ams_bench.tables import Cell, Table


@dataclass
class RunSummary:
    name: str
    run: Run
    history: list[dict[str, Any]]
    results: list[StoredResult]

    @property
    def shown(self) -> dict[str, StoredResult]:
        """By checkpoint, the results in the run's most telling setting."""
        matching = [result for result in reversed(self.results) if result.setting == self.results[0].setting]
        return dict(sorted({result.checkpoint: result for result in matching}.items()))

    @property
    def has_ams(self) -> bool:
        return bool((self.run.config.options("ams") or {}).get("weight"))

    @property
    def method(self) -> str:
        config = self.run.config
        parts = [key for key in PARTS if config.options(key) is not None and key not in ("forgetting", "ams")]
        return " + ".join([config.method, *parts, *(["ams"] if self.has_ams else [])])

    @property
    def at_chance(self) -> bool:
        """No checkpoint is measurably better than always naming the commonest class."""
        if self.results:
            evaluations = [result.evaluation for result in self.shown.values()]
            return all(e.intervals["clean"][0] <= np.bincount(e.labels).max() / e.images for e in evaluations)
        scores, record = [line["val_clean"] for line in self.history if "val_clean" in line], self.run.record
        return bool(scores) and wilson_interval(max(scores), len(record["held_out"]))[0] <= 1 / len(record["classes"])

    def remarks(self) -> list[str]:
        config, lines = self.run.config, list(self.run.record["deviations"])
        if self.at_chance:
            lines.append("It did not train: its accuracy is at chance.")
        if not self.run.finished:
            lines.append(f"It is unfinished, at epoch {len(self.history)} of {config.epochs}.")
        if config.select == "test":
            lines.append("Its best checkpoint was selected on the test set, which flatters it.")
        if not self.results and not config.pretrains:
            lines.append("It has no test results yet: run ams eval.")
        for checkpoint, result in self.shown.items():
            lines += [f"{checkpoint}: robust accuracy may be overstated. {text}" for text in result.evaluation.findings]
        return lines

    def standing(self) -> str | None:
        for result in sorted(self.results, key=lambda each: each.checkpoint):
            if result.dataset and leaderboard.why_not_comparable(result.evaluation, result.dataset) is None:
                place, entries = leaderboard.rank(result.evaluation, result.dataset)
                board = f"{result.dataset} {result.evaluation.norm}"
                return f"The {result.checkpoint} checkpoint would rank {place} of {entries} on {board}."
        return None


def summarise(folders: Sequence[Path]) -> list[RunSummary]:
    runs = [Run.open(folder) for folder in {folder.resolve(): folder for folder in folders}.values()]
    uses = Counter(run.name for run in runs)
    return [RunSummary(r.name if uses[r.name] == 1 else str(r.folder), r, r.history, stored_results(r)) for r in runs]


def accuracy_table(named: Sequence[tuple[str, Sequence[StoredResult], str]]) -> Table:
    """Percentages for each (name, its results, a note), with best minus final where both are there."""
    attacks = list(dict.fromkeys(key for _, results, _ in named for each in results for key in each.evaluation.correct))
    rows: list[list[Cell]] = []
    for name, results, note in named:
        figures: dict[str, list[float | None]] = {}
        for result in results:
            evaluation, accuracy = result.evaluation, result.evaluation.accuracy
            shares = [*map(accuracy.get, attacks), evaluation.worst_case]
            figures[result.checkpoint] = [None if share is None else 100 * share for share in shares]
            low, high = wilson_interval(evaluation.worst_case, evaluation.images)
            threat = f"{evaluation.norm} {format_radius(evaluation.eps)}"
            context: list[Cell] = [f"{100 * low:.1f} to {100 * high:.1f}", threat, evaluation.images, note]
            rows.append([name, result.checkpoint, *figures[result.checkpoint], *context])
        if figures.keys() == {"best", "final"}:
            gaps = [
                None if a is None or b is None else a - b
                for a, b in zip(figures["best"], figures["final"], strict=True)
            ]
            rows.append([name, "best - final", *gaps, None, None, None, None])
    return Table(["run", "checkpoint", *attacks, "worst case", "95% interval", "threat", "images", "note"], rows)


def table_of(summaries: Sequence[RunSummary]) -> Table:
    def note(summary: RunSummary) -> str:
        flags = {
            "did not train": summary.at_chance,
            "selected on test": summary.run.config.select == "test",
            "may be overstated": any(result.evaluation.findings for result in summary.shown.values()),
        }
        return ", ".join(text for text, raised in flags.items() if raised)

    return accuracy_table([(summary.name, list(summary.shown.values()), note(summary)) for summary in summaries])
