"""Intervals for accuracies, and for paired differences between them. All are at 95%."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

Z_95 = 1.959964
_IMBALANCE = 1.5  # the largest class over the smallest

Outcome = Literal["better", "worse", "neutral"]


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    """An interval for a proportion of `count` samples, sound near 0 and 1 too."""
    spread = Z_95**2 / count
    centre = (share + spread / 2) / (1 + spread)
    half_width = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return max(0, centre - half_width), min(1, centre + half_width)


def student_quantile(degrees_of_freedom: int) -> float:
    """The 97.5% point of Student's t."""
    # With t = √ν·tan θ, the density of θ is proportional to cos^(ν−1) θ on a finite range.
    edges = np.linspace(0, math.pi / 2, 100_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees_of_freedom - 1))
    return math.sqrt(degrees_of_freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))


def is_imbalanced(labels: np.ndarray) -> bool:
    """Whether the classes differ so much in size that plain accuracy would mislead."""
    sizes = np.unique(labels, return_counts=True)[1]
    return bool(sizes.max() > _IMBALANCE * sizes.min() + 1)


def is_above_chance(balanced_accuracy: float, labels: np.ndarray) -> bool:
    """Whether a mean accuracy over the classes of `labels` is measurably above what guessing would get."""
    sizes = np.unique(labels, return_counts=True)[1]
    effective_count = len(sizes) ** 2 / (1 / sizes).sum()
    chance = 1 / len(sizes) if len(sizes) > 1 else 0
    return wilson_interval(balanced_accuracy, effective_count)[0] > chance


@dataclass(frozen=True)
class Difference:
    """One accuracy minus another, as a fraction, with its interval. It prints in percentage points."""

    mean: float
    low: float
    high: float

    @property
    def outcome(self) -> Outcome:
        """Which side of zero the interval lies on, or "neutral" if it holds zero."""
        if self.low > 0:
            return "better"
        return "worse" if self.high < 0 else "neutral"

    def __str__(self) -> str:
        return f"{100 * self.mean:+.2f} ({100 * self.low:+.2f} to {100 * self.high:+.2f})"


def paired_difference(changes: np.ndarray) -> Difference:
    """From [seeds, images] of -1, 0 and 1. The interval is the wider of that over images and that over seeds."""
    seeds, images = changes.shape
    # Half an imagined disagreement each way (Agresti and Min) keeps the interval honest when there are few.
    half_width = Z_95 * math.sqrt(changes.mean(0).var() * images + 1) / (images + 2)
    if seeds > 1:
        standard_error = changes.mean(1).std(ddof=1) / math.sqrt(seeds)
        half_width = max(half_width, student_quantile(seeds - 1) * float(standard_error))
    mean = float(changes.mean())
    return Difference(mean, max(mean - half_width, -1), min(mean + half_width, 1))
