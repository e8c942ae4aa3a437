"""Learning-rate schedules, stated in fractions of the run so that they scale with its length."""

import math
from dataclasses import dataclass
from typing import Literal


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class Schedule:
    """A factor on the optimiser's learning rate.

    Args:
        kind: "steps" divides by ten at each milestone; "cosine" falls to `floor`; "onecycle" rises over `warmup`,
            falls to almost nothing, and moves SGD's momentum 0.95 → 0.85 → 0.95.
        milestones: fractions of the run after which "steps" cuts.
        warmup: the fraction of the run spent rising: linearly from `warmup_from`, except under "onecycle".
        per_step: move every step instead of every epoch.
    """

    kind: Literal["steps", "cosine", "onecycle", "constant"] = "steps"
    milestones: tuple[float, ...] = (0.5, 0.75)
    warmup: float = 0.0
    warmup_from: float = 0.02
    floor: float = 0.0
    per_step: bool = False

    def __post_init__(self) -> None:
        if not all(0 <= fraction <= 1 for fraction in (*self.milestones, self.warmup, self.warmup_from, self.floor)):
            raise ValueError("Milestones, warm-up and floor are fractions between 0 and 1: 0.5 is halfway.")

    def at(self, done: int, steps_per_epoch: int, epochs: int) -> tuple[float, float | None]:
        """The rate's factor, and the momentum if the schedule sets one, after `done` steps."""
        length, position = (epochs * steps_per_epoch, done) if self.per_step else (epochs, done // steps_per_epoch)
        if self.kind == "onecycle":
            peak = max(self.warmup * length - 1, 0)
            if position < peak:
                return _cosine(1 / 25, 1, position / peak), _cosine(0.95, 0.85, position / peak)
            progress = (position - peak) / max(length - 1 - peak, 1)
            return _cosine(1, 1 / 250_000, progress), _cosine(0.85, 0.95, progress)
        if self.kind == "steps":
            factor = 0.1 ** sum(position >= max(1, round(milestone * length)) for milestone in self.milestones)
        else:
            factor = _cosine(1, self.floor, position / length) if self.kind == "cosine" else 1.0
        warmup_steps = self.warmup * epochs * steps_per_epoch
        if done < warmup_steps:
            factor = self.warmup_from + (factor - self.warmup_from) * done / warmup_steps
        return factor, None
