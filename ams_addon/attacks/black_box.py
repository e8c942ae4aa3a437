"""A random search that uses no gradient, after Square Attack (Andriushchenko et al., 2020), for inputs of any shape."""

import math

import torch
from torch import Tensor

from ams_addon.attacks.losses import margin
from ams_addon.attacks.threat import ThreatModel, per_sample
from ams_addon.contract.logits import Classifier

_FIRST_SHARE = 0.3  # of the input that one query changes


@torch.no_grad()
def random_search(model: Classifier, x: Tensor, y: Tensor, threat: ThreatModel, queries: int) -> Tensor:
    """The point with the highest margin that `queries` tries find for each sample, shaped like `x`.

    Each try moves a random window to the edge of the ball, and is kept if it helps. The windows shrink as it goes.
    """
    project = threat.projection(x)
    stripes = _random_signs((*x.shape[:-2], 1, x.shape[-1]) if x.ndim > 3 else x.shape, x.device)
    best = project(x + threat.eps * threat.direction(stripes.expand_as(x)))
    best_margin = margin(model(best), y)
    for query in range(1, queries):
        rows = (best_margin <= 0).nonzero()[:, 0]
        if not len(rows):
            break
        share = _FIRST_SHARE * (1 - query / queries) ** 3
        move = threat.direction(_random_window(x[rows], share))
        length = 2 * threat.eps if threat.norm == "Linf" else 2 * threat.eps * math.sqrt(share)
        candidate = threat.projection(x[rows])(best[rows] + length * move)
        candidate_margin = margin(model(candidate), y[rows])
        better = candidate_margin > best_margin[rows]
        best[rows] = torch.where(per_sample(better, like=candidate), candidate, best[rows])
        best_margin[rows] = torch.where(better, candidate_margin, best_margin[rows])
    return best


def _random_window(x: Tensor, share: float) -> Tensor:
    """±1 for each channel within a window that covers about `share` of each sample, and 0 elsewhere."""
    first_axis = 2 if x.ndim > 2 else 1  # feature vectors have no channels
    window = _random_signs((*x.shape[:first_axis], *[1] * (x.ndim - first_axis)), x.device)
    for axis in range(first_axis, x.ndim):
        length = x.shape[axis]
        side = max(1, round(length * share ** (1 / (x.ndim - first_axis))))
        start = per_sample(torch.randint(length - side + 1, (len(x),), device=x.device), like=x)
        positions = torch.arange(length, device=x.device).view(-1, *[1] * (x.ndim - axis - 1))
        window = window * ((positions >= start) & (positions < start + side))
    return window


def _random_signs(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.randint(2, shape, device=device) * 2.0 - 1
