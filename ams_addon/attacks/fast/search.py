"""The gradient search. It spends its steps on the (image, target class) pairs that are nearest to failing."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ams_addon.attacks.fast.climbing import Climb
from ams_addon.attacks.fast.standings import Standings
from ams_addon.attacks.losses import logit_of, wrong_logits

_OPENING = Climb(steps=2)
_MOST_TARGETS = 9
_SAFETY = 2
_LARGE_GAIN = 0.98  # a quantile


@dataclass(frozen=True)
class _Round:
    climb: Climb
    pairs_per_image: float  # how many go first, for each unbroken image
    fewest_pairs: int = 16
    polishes: bool = False  # it goes on from the image's best point, in float32


_ROUNDS = (
    _Round(Climb(steps=3), pairs_per_image=3),
    _Round(Climb(steps=10), pairs_per_image=0.4),
    _Round(Climb(steps=50), pairs_per_image=0.08),
    _Round(Climb(steps=30, first_step=0.25, momentum=0.5), pairs_per_image=0.02, fewest_pairs=4, polishes=True),
)
# Long rounds that still gain much are a sign of noisy gradients. This one averages over many.
_AVERAGING_ROUND = _Round(Climb(steps=200, first_step=0.05, momentum=0.98, jitter=1), pairs_per_image=0.08)
_SETTLED = 0.3  # the last two rounds' reach together, in rises


def search_by_gradient(standings: Standings) -> None:
    """Improve the standings.

    A few untargeted steps break the easy images, and rank the others' wrong classes at an adversarial point. Each round
    then climbs for longer from the nearest pairs. It goes on down the list for as far as its own gains could reach.
    """
    search = _Search(standings)
    reaches = [search.run(each) for each in _ROUNDS]
    if sum(reaches[-2:]) > _SETTLED:
        search.run(_AVERAGING_ROUND)


def _reach_of(gains: Tensor) -> float:
    """How far from failing a pair may be, and still be worth a climb that has had these gains elsewhere."""
    return _SAFETY * gains.cpu().nan_to_num(0.0).quantile(_LARGE_GAIN, interpolation="higher").item()


class _Search:
    """`scores[image, rank]` is the highest margin to the class `targets[image, rank]` so far."""

    def __init__(self, standings: Standings) -> None:
        self.standings = standings
        by_class = standings.x.new_empty(len(standings.x), standings.classes)
        for rows in standings.batches(standings.survivors()):
            x = standings.x[rows]
            summit = _OPENING.run(standings.approximate, x, standings.y[rows], x, standings.threat)
            standings.record(rows, summit.points, summit.margins)
            by_class[rows] = summit.by_class
        self.scores, self.targets = wrong_logits(by_class, standings.y).topk(min(_MOST_TARGETS, standings.classes - 1))

    def run(self, plan: _Round) -> float:
        """One round, and its reach. Pairs are numbered by their place in the flattened scores."""
        standings = self.standings
        rises = standings.rises()[:, None].expand_as(self.scores).flatten()
        before = self.scores.flatten().clone()
        distances = -before / rises
        waiting = distances.argsort()
        done = waiting[:0]
        wave = max(math.ceil(plan.pairs_per_image * len(standings.survivors())), plan.fewest_pairs)
        reach = math.inf
        while True:
            waiting = waiting[standings.unbroken[waiting // self.scores.shape[1]]]
            pairs = waiting[:wave][distances[waiting[:wave]] < reach]
            if not len(pairs):
                return reach if len(done) else 0.0
            self._climb(pairs, plan)
            waiting = waiting[len(pairs) :]
            done = torch.cat([done, pairs])
            reach = _reach_of((self.scores.flatten()[done] - before[done]) / rises[done])
            wave = max(wave, standings.batch_size)

    def _climb(self, pairs: Tensor, plan: _Round) -> None:
        standings = self.standings
        images = pairs // self.scores.shape[1]
        ranks = pairs % self.scores.shape[1]
        model = standings.exact if plan.polishes else standings.approximate
        for batch in standings.batches(images):
            rows = images[batch]
            x = standings.x[rows]
            targets = self.targets[rows, ranks[batch]]
            start = standings.points[rows] if plan.polishes else x
            summit = plan.climb.run(model, x, standings.y[rows], start, standings.threat, targets)
            standings.record(rows, summit.points, summit.margins)
            reached = logit_of(summit.by_class, targets)
            self.scores[rows, ranks[batch]] = self.scores[rows, ranks[batch]].fmax(reached)
