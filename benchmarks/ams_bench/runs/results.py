"""Evaluations as they are stored in a run's `evaluations/` folder: a file for each, merged when they are read."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Literal

import numpy as np

from ams_adapters.robustbench import leaderboard
from ams_addon.attacks import ThreatModel
from ams_addon.contract.errors import UserError
from ams_addon.evaluation import masking
from ams_addon.evaluation.attacks import strength
from ams_addon.evaluation.result import Evaluation
from ams_addon.evaluation.statistics import is_above_chance
from ams_addon.storage.digest import digest
from ams_bench.runs.folder import Run
from ams_bench.runs.record import from_json, read_json, to_json, write_json
from ams_bench.runs.sources import EvaluationSource

Setting = tuple[str, ThreatModel]
# "current": today's files give these very test images. "missing": the files are not at hand.
# "unknown": the result does not say where its images came from, and the run's data do not give them.
Standing = Literal["current", "missing", "unknown"]

# The shares of test images that a model may have seen. Published sets hold a few duplicates of their own.
OVERLAP_THAT_BARS_RANKING = 0.002
OVERLAP_THAT_BARS_A_VERDICT = 0.05


@dataclass
class Result:
    """One checkpoint's evaluation, and what it was of.

    Args:
        checkpoint: "best" or "final"; "given" for a model that is no run's.
        weights: the digest of the evaluated file.
        dataset: the published set, if its whole test split was used.
        evaluation: the verdicts.
        curves: points (radius or steps, accuracy), by kind.
        source: where the test images came from, if that is known.
        seen: how many of them the model was trained or selected on, if that is known.
        columns: the model's logit for each label, if those are in another order.
        standing: whether they are today's test images.
        caveats: short notes on its run. Like `standing`, they are worked out anew and never stored.
        outdone: a stronger attack has been run on this checkpoint, under the same threat, on other images.
    """

    checkpoint: str
    weights: str
    dataset: str | None
    evaluation: Evaluation
    curves: dict[str, list[list[float]]] = field(default_factory=dict)
    source: EvaluationSource | None = None
    seen: int | None = None
    columns: list[int] | None = None
    standing: Standing = "current"
    caveats: tuple[str, ...] = ()
    outdone: bool = False

    @property
    def setting(self) -> Setting:
        """Results with the same setting can be compared image by image."""
        return self.evaluation.sequence, self.evaluation.threat

    @property
    def strength(self) -> float:
        """Of its strongest white-box attack."""
        return strength(self.evaluation.attacks)

    @property
    def overlap(self) -> float:
        """The share of the test images that the model is known to have seen."""
        return (self.seen or 0) / self.evaluation.images

    @property
    def at_chance(self) -> bool:
        """Whether the model is not measurably better than one that always names the same class."""
        return not is_above_chance(self.evaluation.balanced_accuracy["clean"], np.array(self.evaluation.labels))

    def notes(self) -> list[str]:
        """In a few words each, what a reader of its figures must know."""
        raised = {
            "did not train": self.at_chance,
            f"trained on {self.seen} of the test images": self.seen,
            "may be overstated": self.evaluation.findings,
            "a stronger attack was run": self.outdone,
            "test data not at hand": self.standing == "missing",
            "test data unknown": self.standing == "unknown",
        }
        return [*self.caveats, *(text for text, applies in raised.items() if applies)]

    def remarks(self) -> list[str]:
        """The same in full sentences, where more can be said."""
        lines = [f"robust accuracy may be overstated. {finding}" for finding in self.evaluation.findings]
        lines += filter(None, [self.evaluation.describe_audit()])
        if self.at_chance:
            lines.append("it is at chance, no better than a constant classifier that always names one class.")
        if self.seen:
            lines.append(f"it was trained or selected on {self.seen:,} of the {self.evaluation.images:,} test images.")
        return [f"{self.checkpoint}: {line}" for line in lines]

    def departure_from_protocol(self) -> str | None:
        """Why it cannot stand on a leaderboard, if so."""
        if self.overlap > OVERLAP_THAT_BARS_RANKING:
            return f"the model was trained or selected on {self.seen:,} of the test images"
        return leaderboard.departure_from_protocol(self.evaluation, self.dataset)

    @classmethod
    def read(cls, path: Path) -> "Result":
        """From a file of any released version."""
        try:
            content = read_json(path)
            source = content.get("source") and from_json(EvaluationSource, content["source"], path)
            evaluation = Evaluation.from_json(content["evaluation"])
            plain = {name: content[name] for name in ("checkpoint", "weights", "dataset", "curves")}
            return cls(
                **plain, evaluation=evaluation, source=source, seen=content.get("seen"), columns=content.get("columns")
            )
        except (UserError, LookupError, TypeError) as error:
            reason = error if isinstance(error, UserError) else f"{path} is damaged, or is not a result."
            raise UserError(f"{reason} Move it away, and evaluate again.") from error

    def add_to(self, run: Run) -> None:
        """Store it. Only the same evaluation, repeated, takes the place of an earlier one."""
        evaluation = self.evaluation
        source = self.source and to_json(self.source)
        protocol = [evaluation.sequence, str(evaluation.threat), evaluation.eps, evaluation.seed, evaluation.attacks]
        name = digest(self.weights, protocol, source, list(self.curves))
        content = {
            name: getattr(self, name) for name in ("checkpoint", "weights", "dataset", "curves", "seen", "columns")
        }
        content |= {"evaluation": evaluation.to_json(), "source": source}
        write_json(run.folder / "evaluations" / f"{self.checkpoint}-{name}.json", content)


def stored_results(run: Run) -> list[Result]:
    """Every result in the run's folder, as it was stored."""
    patterns = ("best-*.json", "final-*.json")
    return [Result.read(path) for pattern in patterns for path in sorted(run.folder.glob(f"evaluations/{pattern}"))]


def merged(results: Iterable[Result], own_threat: ThreatModel) -> list[Result]:
    """One result for each checkpoint and setting, with the findings of all. The most telling come first."""
    groups: dict[tuple[str, Setting], list[Result]] = defaultdict(list)
    for result in results:
        groups[result.checkpoint, result.setting].append(result)
    joined = [_join(group) for group in groups.values()]
    joined = [in_light_of(result, joined) for result in joined]

    def merit(result: Result) -> tuple[bool, float, int, int]:
        evaluation = result.evaluation
        return evaluation.threat == own_threat, result.strength, evaluation.images, len(evaluation.attacks)

    return sorted(joined, key=merit, reverse=True)


def in_light_of(result: Result, results: Iterable[Result]) -> Result:
    """`result`, with what the others say of the same checkpoint under the same threat model, on any images."""
    evaluation = replace(result.evaluation)
    same_threat = (each for each in results if each.evaluation.threat == evaluation.threat and each is not result)
    peers = [each for each in same_threat if each.checkpoint == result.checkpoint]
    others = [peer.evaluation for peer in peers]
    if not any(name.startswith("autoattack") for name in evaluation.attacks):  # that suite settles others' doubts
        evaluation.findings = list(dict.fromkeys(text for each in (evaluation, *others) for text in each.findings))
    masking.check_transfer(evaluation, others)
    return replace(result, evaluation=evaluation, outdone=any(peer.strength > result.strength for peer in peers))


def _join(group: Sequence[Result]) -> Result:
    evaluation = reduce(Evaluation.added_to, (result.evaluation for result in group))
    attacks = dict(sorted(evaluation.attacks.items(), key=lambda item: (strength([item[0]]), item[0])))
    for name in attacks:
        seeds = {result.evaluation.seed for result in group if name in result.evaluation.attacks}
        if len(seeds) > 1:
            attacks[name] += f", the worst of {len(seeds)} seeds"
    correct = {name: evaluation.correct[name] for name in ("clean", *attacks)}
    counts = [result.seen for result in group if result.seen is not None]
    return replace(
        min(group, key=lambda result: result.standing != "current"),
        dataset=next((result.dataset for result in group if result.dataset), None),
        evaluation=replace(evaluation, attacks=attacks, correct=correct),
        curves={kind: points for result in group for kind, points in result.curves.items()},
        seen=max(counts, default=None),
    )
