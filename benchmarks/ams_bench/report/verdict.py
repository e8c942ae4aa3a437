"""The answer for pairs of runs, from the very figures that the table shows; or the reason why there is none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ams_addon.contract.errors import UserError, listed
from ams_addon.evaluation.attacks import strength
from ams_addon.evaluation.comparison import Comparison, compare
from ams_addon.evaluation.result import Evaluation
from ams_addon.evaluation.statistics import Outcome
from ams_bench.report.summary import RunSummary
from ams_bench.report.trade_off import matched_by_the_baseline, price_of_the_gain
from ams_bench.runs.folder import CHECKPOINTS
from ams_bench.runs.results import OVERLAP_THAT_BARS_A_VERDICT, Result, Setting

Pair = tuple[RunSummary, RunSummary]

_OF_A_MODEL = {"better": "more robust", "worse": "less robust", "neutral": "not measurably more or less robust"}
_OF_THE_METHOD = {"better": "helped", "worse": "hurt", "neutral": "made no measurable difference"}


@dataclass(frozen=True)
class VerdictRow:
    """One checkpoint's comparison, the setting that it was made in, and notes on the results behind it."""

    comparison: Comparison
    setting: Setting
    notes: tuple[str, ...]


@dataclass
class Verdict:
    """A sentence, and what it rests on.

    Args:
        title: names the runs.
        sentence: the answer, or why there is none.
        basis: the threat, the attacks and the images, and whatever limits the answer.
        rows: by checkpoint, the second of each pair minus the first.
        reservations: sentences on what a gain cost, or how else it could have been had.
        judged: the second run of each pair.
        is_about_ams: the runs of a pair differ in nothing else.
    """

    title: str
    sentence: str = ""
    basis: str = ""
    rows: dict[str, VerdictRow] = field(default_factory=dict)
    reservations: list[str] = field(default_factory=list)
    judged: Sequence[RunSummary] = ()
    is_about_ams: bool = False

    @property
    def outcomes(self) -> dict[str, Outcome]:
        """By checkpoint."""
        return {checkpoint: row.comparison.robust.outcome for checkpoint, row in self.rows.items()}

    @property
    def outcome(self) -> Outcome:
        """That of its checkpoints, where they do not contradict each other."""
        decided = set(self.outcomes.values()) - {"neutral"}
        return decided.pop() if len(decided) == 1 else "neutral"

    def __str__(self) -> str:
        comparisons = {checkpoint: row.comparison for checkpoint, row in self.rows.items()}
        gains = [f"{checkpoint}: robust {each.robust}, clean {each.clean}" for checkpoint, each in comparisons.items()]
        return "\n  ".join(filter(None, [f"{self.title}: {self.sentence}", *self.reservations, *gains, self.basis]))


def judge_ams(pairs: Sequence[Pair]) -> Verdict:
    """Did AMS help? `pairs` are (without, with), one for each seed."""
    untaught = [second.name for _, second in pairs if not any(line["teachers"] for line in second.history)]
    verdict = _judge(pairs, f"no teacher ever joined {listed(untaught)}" if untaught else None)
    verdict.is_about_ams = True
    if not verdict.rows:
        return verdict
    outcomes = verdict.outcomes.items()
    if len(pairs) == 1:
        verdict.sentence = f"The run with AMS is {_in_words(verdict, _OF_A_MODEL)}."
        verdict.basis += " With one seed this describes these checkpoints, not the method."
    else:
        verdict.sentence = f"Over {len(pairs)} seeds, AMS {_in_words(verdict, _OF_THE_METHOD)}."
    gained = [checkpoint for checkpoint, each in outcomes if each == "better"]
    verdict.reservations += filter(None, (matched_by_the_baseline(pairs, checkpoint) for checkpoint in gained))
    unknown = dict.fromkeys(name for pair in pairs for summary in pair for name in summary.unknown_inputs())
    if unknown:
        verdict.basis += f" Whether they had the same {' and '.join(unknown)} is unknown."
    return verdict


def judge_two_models(pair: Pair, differences: Sequence[str]) -> Verdict:
    """Is the second more robust than the first? `differences` say, in words, what sets them apart."""
    verdict = _judge([pair], None)
    if verdict.rows:
        verdict.sentence = f"Beside “{pair[0].name}”, “{pair[1].name}” is {_in_words(verdict, _OF_A_MODEL)}."
        verdict.basis += f" What differs: {'; '.join(differences) or 'nothing that their records hold'}."
    return verdict


def _in_words(verdict: Verdict, words: Mapping[str, str]) -> str:
    """Checkpoints are named only where they disagree, or where one has no verdict."""
    outcomes = verdict.outcomes
    if len(set(outcomes.values())) == 1 and set(outcomes) >= set(verdict.judged[0].run.checkpoints):
        return words[verdict.outcome]
    return ", and ".join(f"{words[each]} at the {checkpoint} checkpoint" for checkpoint, each in outcomes.items())


def _judge(pairs: Sequence[Pair], obstacle: str | None) -> Verdict:
    title = f"{pairs[0][1].name} against {pairs[0][0].name}"
    if len(pairs) > 1:
        title += f", and the same pair for {len(pairs) - 1} more seed(s)"
    verdict = Verdict(title, judged=[second for _, second in pairs])
    runs = [summary for pair in pairs for summary in pair]
    unfinished = [summary.name for summary in runs if not summary.run.finished]
    if unfinished:
        verdict.sentence = f"No verdict: {listed(unfinished)} is unfinished."
        return verdict

    reasons = {}
    for checkpoint in CHECKPOINTS:
        try:
            if all(checkpoint in summary.run.checkpoints for summary in runs):
                verdict.rows[checkpoint] = _compare_checkpoint(runs, checkpoint)
        except UserError as reason:
            reasons[checkpoint] = str(reason)
    if not verdict.rows or obstacle:
        verdict.sentence = f"No verdict: {obstacle if verdict.rows else next(iter(reasons.values()))}."
        verdict.rows = {}
        return verdict

    verdict.reservations += filter(
        None, (price_of_the_gain(row.comparison, name) for name, row in verdict.rows.items())
    )
    bases = {checkpoint: row.comparison.basis for checkpoint, row in verdict.rows.items()}
    sentences = [f"{name.capitalize()}: {text}" for name, text in bases.items()]
    sentences = sentences if len(set(bases.values())) > 1 else list(bases.values())[:1]
    sentences += [f"No verdict on the {checkpoint} checkpoint: {reason}." for checkpoint, reason in reasons.items()]
    notes = dict.fromkeys(note for row in verdict.rows.values() for note in row.notes)
    verdict.basis = " ".join([*sentences, *([f"Note: {', '.join(notes)}."] if notes else [])])
    return verdict


def _compare_checkpoint(runs: Sequence[RunSummary], checkpoint: str) -> VerdictRow:
    """`runs` alternate between first and second. A `UserError` says why they cannot be compared."""
    results = _in_one_setting(runs, checkpoint)
    named = list(zip((summary.name for summary in runs), results, strict=True))
    obstacles = {
        "{} did not train: it is at chance": [name for name, each in named if each.at_chance],
        "{} trained on test images": [name for name, each in named if each.overlap > OVERLAP_THAT_BARS_A_VERDICT],
        "there are signs that the robust accuracy of {} is overstated": [
            n for n, each in named if each.evaluation.findings
        ],
        "the test images of {} are not today's; run ams eval": [n for n, each in named if each.standing == "unknown"],
        "{} has faced a stronger attack than they have in common": [name for name, each in named if each.outdone],
    }
    for reason, names in obstacles.items():
        if names:
            raise UserError(reason.format(listed(names)))
    evaluations = _under_the_same_attacks([result.evaluation for result in results])
    notes = tuple(note for result in results for note in result.notes())
    return VerdictRow(compare(evaluations[::2], evaluations[1::2]), results[0].setting, notes)


def _in_one_setting(runs: Sequence[RunSummary], checkpoint: str) -> list[Result]:
    """A result of each run, all on the same images under the same threat, and each with a white-box attack."""

    def usable(summary: RunSummary) -> dict[Setting, Result]:
        attacked = (result for result in summary.results if result.strength and result.evaluation.eps)
        return {result.setting: result for result in attacked if result.checkpoint == checkpoint}

    by_run = [usable(summary) for summary in runs]
    for setting in by_run[0]:
        if all(setting in results for results in by_run):
            return [results[setting] for results in by_run]
    raise UserError(
        "evaluate each run with ams eval, on the same images and with a white-box attack at one radius above 0"
    )


def _under_the_same_attacks(evaluations: list[Evaluation]) -> list[Evaluation]:
    """Their worst cases, if they faced the same attacks; else the column of an attack that is the strongest of each."""
    if all(each.attacks == evaluations[0].attacks for each in evaluations):
        return evaluations
    strongest = max(strength(each.attacks) for each in evaluations)
    common = [name for name in evaluations[0].attacks if len({each.attacks.get(name) for each in evaluations}) == 1]
    candidates = [name for name in common if strength([name]) == strongest]
    if not candidates:
        raise UserError("they have not faced the same attacks; evaluate each with the same ams eval options")
    attack = min(candidates, key=lambda name: sum(each.accuracy[name] for each in evaluations))
    return [each.under(attack) for each in evaluations]
