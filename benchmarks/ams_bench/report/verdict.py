"""Did AMS help? Paired comparisons between runs that differ in nothing else."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy import stats

from ams_adapters.robustbench import Evaluation
from ams_adapters.robustbench.result import Z_95
from ams_bench.data.cache import digest
from ams_bench.report.summary import RunSummary

Pair = tuple[RunSummary, RunSummary]
_ONE_SEED = {"better": "more robust", "worse": "less robust", "neutral": "not measurably different"}
_SEVERAL_SEEDS = {"better": "helped", "worse": "hurt", "neutral": "made no measurable difference to"}


@dataclass
class Difference:
    """With AMS minus without, in points, and its 95% interval."""

    mean: float
    low: float
    high: float

    @property
    def tone(self) -> str:
        return "better" if self.low > 0 else "worse" if self.high < 0 else "neutral"

    def __str__(self) -> str:
        return f"{self.mean:+.2f} ({self.low:+.2f} to {self.high:+.2f})"


def paired_difference(changes: np.ndarray) -> Difference:
    """From [seeds, images] of -1, 0 and 1. The interval is the wider of that over images and that over seeds."""
    seeds, images = changes.shape
    # Half an imagined disagreement each way (Agresti and Min) keeps the interval honest when there are few.
    half_width = Z_95 * math.sqrt((changes.mean(0).var() * images + 1) / (images + 2) ** 2)
    if seeds > 1:
        half_width = max(half_width, stats.t.ppf(0.975, seeds - 1) * stats.sem(changes.mean(1)))
    mean = changes.mean()
    return Difference(100 * mean, 100 * (mean - half_width), 100 * (mean + half_width))


@dataclass
class Verdict:
    title: str
    sentence: str
    tone: str = "neutral"
    basis: str = ""
    rows: list[tuple[str, Difference, Difference]] = field(default_factory=list)  # checkpoint, robust, clean


def verdicts(summaries: Sequence[RunSummary]) -> list[Verdict]:
    def identity(summary: RunSummary, *ignored: str) -> str:
        settings = {k: v for k, v in summary.run.config.settings().items() if k not in ("data", "forgetting", *ignored)}
        return digest(settings, summary.run.record["fingerprint"])

    baselines = {identity(summary, "ams"): summary for summary in summaries if not summary.has_ams}
    groups: dict[str, dict[int, Pair]] = defaultdict(dict)
    for summary in summaries:
        if summary.has_ams and (baseline := baselines.get(identity(summary, "ams"))):
            groups[identity(summary, "seed")][summary.run.config.seed] = (baseline, summary)
    return [_judge(list(pairs.values())) for pairs in groups.values()]


def _judge(pairs: list[Pair]) -> Verdict:
    title = f"{pairs[0][1].name} against {pairs[0][0].name}"
    if len(pairs) > 1:
        title += f", and the same pair for {len(pairs) - 1} more seed(s)"
    runs = [summary for pair in pairs for summary in pair]
    if failed := [summary.name for summary in runs if summary.at_chance]:
        return Verdict(title, f"No verdict: {', '.join(failed)} did not train.")
    verdict = Verdict(title, "No verdict yet: evaluate each run on the same images with ams eval.")
    for checkpoint in ("best", "final"):
        if evaluations := _comparable(runs, checkpoint):
            attacks = [name for name in evaluations[0].correct if all(name in each.correct for each in evaluations)]
            robust, clean = (_difference(evaluations, names) for names in (attacks, ["clean"]))
            verdict.rows.append((checkpoint, robust, clean))
            verdict.basis = f"Worst case of {', '.join(attacks[1:])} on {evaluations[0].images:,} test images."
            if any(each.findings for each in evaluations):
                return Verdict(title, "No verdict: an evaluation found signs that robust accuracy is overstated.")
    if verdict.rows:
        tones = {checkpoint: robust.tone for checkpoint, robust, _ in verdict.rows}
        decided = set(tones.values()) - {"neutral"}
        verdict.tone = decided.pop() if len(decided) == 1 else "neutral"
        if len(pairs) == 1:
            clauses = [f"the {name} checkpoint with AMS is {_ONE_SEED[tone]}" for name, tone in tones.items()]
            verdict.sentence = f"In these two runs, {', and '.join(clauses)}."
            verdict.basis += " With one seed this describes these checkpoints, not the method."
        else:
            clauses = [f"{_SEVERAL_SEEDS[tone]} the {name} checkpoint" for name, tone in tones.items()]
            verdict.sentence = f"Over {len(pairs)} seeds, AMS {', and '.join(clauses)}."
    return verdict


def _comparable(runs: list[RunSummary], checkpoint: str) -> list[Evaluation]:
    """One evaluation per run, all on the same images and with at least one attack in common."""
    stored = [{r.setting: r.evaluation for r in reversed(run.results) if r.checkpoint == checkpoint} for run in runs]
    for setting in (result.setting for result in runs[0].results):
        found = [each[setting] for each in stored if setting in each]
        if len(found) == len(runs) and set.intersection(*(set(each.attacks) for each in found)):
            return found
    return []


def _difference(evaluations: list[Evaluation], attacks: list[str]) -> Difference:
    survived = np.array(
        [np.logical_and.reduce([each.correct[name] for name in attacks]) for each in evaluations], float
    )
    return paired_difference(survived[1::2] - survived[::2])
