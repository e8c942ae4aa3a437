"""A random search that uses no gradient, after Square Attack (Andriushchenko et al., 2020), for inputs of any shape."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ams_addon.attacks.losses import margin
from ams_addon.attacks.threat import ThreatModel, per_sample
from ams_addon.contract.logits import Classifier

_FIRST_SHARE = 0.2  # of the input that one query changes
_LAST_SHARE = 0.005

Window = tuple[slice, ...]


@dataclass(frozen=True)
class RandomSearch:
    """Each query moves a random window to the edge of the ball, and is kept if it helps. The windows shrink."""

    queries: int

    @torch.no_grad()
    def run(self, model: Classifier, x: Tensor, y: Tensor, start: Tensor, threat: ThreatModel) -> tuple[Tensor, Tensor]:
        """The best point that it reaches from `start`, shaped like `x`, and the margin there."""
        moves = _BoxMoves(x, threat) if threat.norm == "Linf" else _BallMoves(x, threat)
        best = start.clone()
        best_margin = margin(model(best), y)
        for query in range(self.queries):
            share = _FIRST_SHARE * (_LAST_SHARE / _FIRST_SHARE) ** math.sqrt(query / self.queries)
            changed, values = moves.propose(best, _random_window(x.shape, share))
            previous = best[changed].clone()
            best[changed] = values
            margins = margin(model(best), y)
            best[changed] = torch.where(per_sample(margins >= best_margin, like=x), values, previous)
            best_margin = best_margin.fmax(margins)
        return best, best_margin


class _BoxMoves:
    """Under ℓ∞ only the window changes, so a query costs little beyond the model."""

    def __init__(self, x: Tensor, threat: ThreatModel) -> None:
        project = threat.projection(x)
        self._lowest = project(x - threat.eps)
        self._highest = project(x + threat.eps)

    def propose(self, points: Tensor, window: Window) -> tuple[Window, Tensor]:
        upward = _coin_flips(points)
        lowest = self._lowest[window]
        highest = self._highest[window]
        already_there = (torch.where(upward, highest, lowest) == points[window]).flatten(1).all(1)
        return window, torch.where(upward ^ per_sample(already_there, like=points), highest, lowest)


class _BallMoves:
    """Under ℓ2 the rest of the perturbation shrinks to pay for the window."""

    def __init__(self, x: Tensor, threat: ThreatModel) -> None:
        self._project = threat.projection(x)
        self._step = 2 * threat.eps / math.sqrt(x[0].numel())

    def propose(self, points: Tensor, window: Window) -> tuple[Window, Tensor]:
        moved = points.clone()
        moved[window] += torch.where(_coin_flips(points), self._step, -self._step)
        return (slice(None),), self._project(moved)


def _first_spatial_axis(dimensions: int) -> int:
    return 2 if dimensions > 2 else 1  # feature vectors have no channels


def _random_window(shape: torch.Size, share: float) -> Window:
    """About `share` of a sample, in all its channels. The samples of a batch get the same one."""
    first_axis = _first_spatial_axis(len(shape))
    window = [slice(None)] * first_axis
    for length in shape[first_axis:]:
        side = max(1, round(length * share ** (1 / (len(shape) - first_axis))))
        start = int(torch.randint(length - side + 1, ()))
        window.append(slice(start, start + side))
    return tuple(window)


def _coin_flips(x: Tensor) -> Tensor:
    """One for each sample and channel, shaped to broadcast over `x`."""
    first_axis = _first_spatial_axis(x.ndim)
    return torch.rand(*x.shape[:first_axis], *[1] * (x.ndim - first_axis), device=x.device) < 0.5
