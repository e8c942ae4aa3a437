"""The attack called "fast": a short search that spends its steps on the images nearest to failing."""

import math

import torch
from torch import Tensor

from ams_addon.attacks.pgd import Classifier, ascend, margin
from ams_addon.attacks.threat import ThreatModel

_TARGETS = 9
_OPENING_STEPS = 3
# Each later round: the pairs kept per unbroken image, its steps, and its first step size in radii.
_ROUNDS = ((1.0, 15, 1.0), (0.25, 60, 1.0))
_EXTRA_L2_ROUND = (4.0, 8, 1.0)  # under ℓ2, the opening steps are too few to tell which targets are nearest
_FLOAT32_ROUND = (0.08, 30, 0.25)  # half precision cannot resolve the last hundredths of a margin


def margin_search(
    quick: Classifier, exact: Classifier, x: Tensor, y: Tensor, threat: ThreatModel, batch_size: int
) -> Tensor:
    """Adversarial examples for the images that the search breaks; the others come back unchanged.

    Every image is pushed a few steps towards each of its likeliest wrong classes. The (image, target) pairs that come
    closest then get longer and longer runs. `quick` may compute in half precision; only `exact` gives verdicts.
    """
    with torch.no_grad():
        logits = torch.cat([exact(chunk) for chunk in x.split(batch_size)])
    ranked = logits.scatter(1, y[:, None], -torch.inf).argsort(1, descending=True)[:, : logits.shape[1] - 1]
    found, unbroken = x.clone(), logits.argmax(1) == y

    def push(model: Classifier, images: Tensor, targets: Tensor, points: Tensor, steps: int, size: float) -> Tensor:
        """Improve `points` in place, record what breaks, and return each pair's margin."""
        reach = size * threat.eps * (2 if threat.norm == "L2" else 1)
        sizes = [reach * (1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps)]
        scores = x.new_zeros(len(images))
        for rows in torch.arange(len(images), device=x.device).split(batch_size):
            rows = rows[unbroken[images[rows]]]
            if len(rows):
                own = images[rows]
                points[rows], scores[rows] = _climb(model, x[own], y[own], targets[rows], points[rows], threat, sizes)
                close = rows[scores[rows] > -0.1]
                with torch.no_grad():
                    fooled = close[exact(points[close]).argmax(1) != y[images[close]]] if len(close) else close
                for row in fooled.tolist():  # one at a time, since two pairs may share an image
                    found[images[row]], unbroken[images[row]] = points[row], False
        return scores

    opening = []
    for targets in ranked[:, :_TARGETS].T:
        images = unbroken.nonzero()[:, 0]
        points = x[images]
        opening.append(
            (images, targets[images], points, push(quick, images, targets[images], points, _OPENING_STEPS, 1))
        )
    images, targets, points, scores = (torch.cat(field) for field in zip(*opening, strict=True))

    rounds = [_EXTRA_L2_ROUND, *_ROUNDS] if threat.norm == "L2" else _ROUNDS
    for model, (share, steps, size) in [*((quick, each) for each in rounds), (exact, _FLOAT32_ROUND)]:
        alive = unbroken[images].nonzero()[:, 0]
        kept = alive[scores[alive].argsort(descending=True)[: math.ceil(share * int(unbroken.sum()))]]
        images, targets, points = images[kept], targets[kept], points[kept]
        scores = push(model, images, targets, points, steps, size)
    return found


def _climb(
    model: Classifier, x: Tensor, y: Tensor, targets: Tensor, start: Tensor, threat: ThreatModel, sizes: list[float]
) -> tuple[Tensor, Tensor]:
    """The best point on the way up the margin to `targets`, and its score. A misclassified point always wins."""
    best, best_score = start.clone(), x.new_full((len(x),), -torch.inf)

    def targeted_margin(point: Tensor) -> Tensor:
        nonlocal best, best_score
        logits = model(point)
        gain = (logits.gather(1, targets[:, None]) - logits.gather(1, y[:, None]))[:, 0]
        overall = margin(logits.detach(), y)
        score = torch.where(overall > 0, overall, gain.detach())
        best = torch.where((score > best_score).view(-1, *[1] * (x.ndim - 1)), point.detach(), best)
        best_score = torch.fmax(score, best_score)
        return gain

    last = ascend(targeted_margin, x, start, threat, sizes)
    with torch.no_grad():
        targeted_margin(last)
    return best, best_score
