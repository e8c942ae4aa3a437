"""The Constraint Relaxation attack (Zhang et al., AAAI 2025) with its published settings: the rival of "fast".

It is defined for ℓ∞ and inputs in [0, 1].
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ams_addon.attacks.losses import cross_entropy, logit_of, margin, wrong_logits
from ams_addon.contract.logits import Classifier

_RANKING_STEPS = [0.5] * 5 + [0.25] + [0.5] * 4  # in radii
_CYCLE_STEPS = (0.5, 0.25, 0.125, 0.0625, 0.05)
_PHASE = 10  # steps; a cycle roams beyond the radius, returns to it, and goes on after a shake
_RUNS = 5
_WORTH_A_RESTART = -0.05


def constraint_relaxation(model: Classifier, x: Tensor, y: Tensor, eps: float) -> Tensor:
    """Adversarial examples for the images that it breaks, and other points of the ball for the rest."""
    attack = _Attack(model, x, y, eps)
    logits = attack.climb_cross_entropy()
    target_count = math.ceil(math.log(logits.shape[1]))
    targets = wrong_logits(logits, y).topk(target_count).indices.T
    promising = torch.ones_like(targets, dtype=torch.bool)
    for _ in range(_RUNS):
        for rank in range(target_count):
            rows = (promising[rank] & attack.unbroken).nonzero()[:, 0]
            promising[rank] = attack.climb_margin(rows, targets[rank])
    return attack.found


@dataclass
class _Attack:
    model: Classifier
    x: Tensor
    y: Tensor
    eps: float

    def __post_init__(self) -> None:
        self.found = self.x.clone()
        self.unbroken = torch.ones_like(self.y, dtype=torch.bool)

    def climb_cross_entropy(self) -> Tensor:
        """Returns the logits at the last points."""
        rows = torch.arange(len(self.x), device=self.x.device)
        points = self._shaken(self.x, self.eps)
        for step in _RANKING_STEPS:
            logits = self.model(points.requires_grad_())
            (gradient,) = torch.autograd.grad(cross_entropy(logits, self.y[rows]).sum(), points)
            self._record(rows, points.detach(), margin(logits, self.y[rows]))
            points = self._within(self.eps, rows, points.detach() + step * self.eps * gradient.sign())
            points = points[self.unbroken[rows]]
            rows = rows[self.unbroken[rows]]
            if not len(rows):
                return logits.new_zeros(len(self.x), logits.shape[1])
        with torch.no_grad():
            logits = self.model(points)
        self._record(rows, points, margin(logits, self.y[rows]))
        return logits.new_zeros(len(self.x), logits.shape[1]).index_copy(0, rows, logits)

    def climb_margin(self, rows: Tensor, targets: Tensor) -> Tensor:
        """One run from a random start. Returns which images came near enough to be worth another, [images]."""
        promising = torch.zeros_like(self.unbroken)
        points = self._shaken(self.x[rows], self.eps)
        for step in _CYCLE_STEPS:
            length = step * self.eps
            for position in range(3 * _PHASE):
                if not len(rows):
                    return promising
                if position == 2 * _PHASE:
                    points = self._shaken(self._within(self.eps - length, rows, points), length)
                logits = self.model(points.requires_grad_())
                margins = logit_of(logits, targets[rows]) - logit_of(logits, self.y[rows])
                (gradient,) = torch.autograd.grad(margins.sum(), points)
                judged = points.detach()
                radius = self.eps + length if position < _PHASE else self.eps
                points = self._within(radius, rows, judged + length * gradient.sign())
                if position <= _PHASE:  # the point may lie outside the ball
                    judged = self._within(self.eps, rows, points)
                    with torch.no_grad():
                        margins = margin(self.model(judged), self.y[rows])
                self._record(rows, judged, margins)
                promising[rows[margins > _WORTH_A_RESTART]] = True
                goes_on = self.unbroken[rows]
                if position == 2 * _PHASE - 1:
                    goes_on &= margins >= -step
                points = points[goes_on]
                rows = rows[goes_on]
        return promising

    def _record(self, rows: Tensor, points: Tensor, margins: Tensor) -> None:
        fooled = margins > 0
        self.found[rows[fooled]] = points[fooled]
        self.unbroken[rows[fooled]] = False

    def _within(self, radius: float, rows: Tensor, points: Tensor) -> Tensor:
        x = self.x[rows]
        return points.clamp(x - radius, x + radius).clamp(0, 1)

    @staticmethod
    def _shaken(points: Tensor, radius: float) -> Tensor:
        return (points + torch.empty_like(points).uniform_(-radius, radius)).clamp(0, 1)
