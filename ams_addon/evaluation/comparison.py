"""Is one model more robust than another? The paired answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ams_addon.contract.errors import UserError
from ams_addon.evaluation.result import Evaluation
from ams_addon.evaluation.statistics import Difference, paired_difference

_WORDS = {"better": "more robust than", "worse": "less robust than", "neutral": "not measurably different from"}


@dataclass(frozen=True)
class Comparison:
    """The second model minus the first, paired by image. It prints as a sentence.

    Args:
        robust: the difference in worst-case accuracy.
        clean: the difference in clean accuracy.
        seeds: how many pairs of models it rests on. With one, it speaks of those two checkpoints and not of a method.
        basis: the threat model, the attacks and the number of images, in words.
        findings: the evaluations' reasons to distrust their figures, and with them this comparison.
    """

    robust: Difference
    clean: Difference
    seeds: int
    basis: str
    findings: tuple[str, ...] = ()

    @property
    def difference(self) -> float:
        """The second's worst-case accuracy minus the first's, as a fraction."""
        return self.robust.mean

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of `difference`: the wider of that over images and Student's over seeds."""
        return self.robust.low, self.robust.high

    def __str__(self) -> str:
        if self.findings:
            return f"No verdict: robust accuracy may be overstated. {self.findings[0]}"
        subject = "The second model" if self.seeds == 1 else f"Over {self.seeds} seeds, the second model"
        points = f"{self.robust} points; clean accuracy {self.clean}"
        return f"{subject} is {_WORDS[self.robust.outcome]} the first: {points}. {self.basis}"


def compare(first: Evaluation | Sequence[Evaluation], second: Evaluation | Sequence[Evaluation]) -> Comparison:
    """The paired difference, `second` minus `first`, of two evaluations or of two lists of them by seed.

    Raises:
        UserError: unless all are on the same images, in the same order, under the same threat model and attacks.

    Example:
        result = compare(evaluate(baseline, data), evaluate(with_ams, data))
        print(result.difference, result.interval)
    """
    before, after = (list(side) if isinstance(side, Sequence) else [side] for side in (first, second))
    if not all(isinstance(each, Evaluation) for each in before + after):
        raise UserError("compare takes what evaluate returns: two evaluations, or two lists of them.")
    if len(before) != len(after) or not before:
        raise UserError(f"Evaluations are paired by seed, and there are {len(before)} and {len(after)}.")
    reference = before[0]
    for other in before + after:
        _check_comparable(reference, other)
    pairs = list(zip(before, after, strict=True))
    robust = np.array([b.survivors.astype(float) - a.survivors for a, b in pairs])
    clean = np.array([b.correct["clean"].astype(float) - a.correct["clean"] for a, b in pairs])
    attacks = ", ".join(reference.attacks)
    measure = f"Worst case of {attacks}" if len(reference.attacks) > 1 else f"Accuracy under {attacks}"
    return Comparison(
        robust=paired_difference(robust),
        clean=paired_difference(clean),
        seeds=len(pairs),
        basis=f"{measure} at {reference.threat} on {reference.images:,} test images.",
        findings=tuple(finding for each in before + after for finding in each.findings),
    )


def _check_comparable(first: Evaluation, second: Evaluation) -> None:
    if not first.attacks or not first.eps:
        raise UserError("These evaluations ran no attack, or had a radius of 0, so they say nothing of robustness.")
    if first.sequence != second.sequence:
        order = " in another order (is the loader shuffled?)" if first.fingerprint == second.fingerprint else ""
        raise UserError(f"The evaluations are on {'the same' if order else 'different'} images{order}.")
    if first.threat != second.threat:
        raise UserError(f"The evaluations are under different threat models: {first.threat} and {second.threat}.")
    if first.attacks.keys() != second.attacks.keys():
        names = f"{', '.join(first.attacks)} and {', '.join(second.attacks) or 'none'}"
        raise UserError(f"The evaluations ran different attacks: {names}.")
    for name, description in first.attacks.items():
        if description != second.attacks[name] and not (first.findings or second.findings):
            raise UserError(f"{name} was not the same attack in both: {description}, against {second.attacks[name]}.")
