"""Checks the gradient search's survivors by other means, and goes on with whichever of them works."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ams_addon.attacks.fast.black_box import RandomSearch
from ams_addon.attacks.fast.climbing import Climb
from ams_addon.attacks.fast.standings import Standings

RESTARTS = "restarts"
BLACK_BOX = "black-box search"

_SAMPLE_SHARE = 0.06  # of the survivors, for a probe's second round
_SMALLEST_SAMPLE = 4
_SAFETY = 2
_CLEAR_GAIN = 0.03  # in rises
_ROUNDS_FOR_ALL = 2  # that every model gets
_WORTH_THE_LAST_ROUND = 0.003  # the share of the images that the round before must have broken


def _smoothed(steps: int, momentum: float) -> Climb:
    return Climb(steps, first_step=0.5, momentum=momentum, jitter=2)


_ROUNDS: dict[str, Sequence[Climb | RandomSearch]] = {
    RESTARTS: [_smoothed(10, 0.8), _smoothed(40, 0.9), _smoothed(100, 0.8), _smoothed(100, 0.97), _smoothed(300, 0.97)],
    BLACK_BOX: [RandomSearch(12), RandomSearch(300), RandomSearch(700), RandomSearch(1500), RandomSearch(2500)],
}


@dataclass
class Audit:
    """What an audit found, in numbers of images.

    Args:
        examined: those that had withstood the gradient search.
        broken: how many of them each probe broke.
        last_finds: how many fell in each probe's last round, together. The probes had not run dry if this is above 0.
    """

    examined: int = 0
    broken: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_ROUNDS, 0))
    last_finds: int = 0

    def __add__(self, other: "Audit") -> "Audit":
        broken = {probe: count + other.broken[probe] for probe, count in self.broken.items()}
        return Audit(self.examined + other.examined, broken, self.last_finds + other.last_finds)


def audit_survivors(standings: Standings, *, escalate: bool = True) -> Audit:
    """Improve the standings with restarts on a smoothed gradient, and with a search that uses no gradient.

    Each probe first tries every survivor briefly, and then at length a sample: those nearest to failing, and those on
    which it did best. With `escalate`, one that gains ground goes on, for longer, with all that it could reach.
    """
    audit = Audit(examined=len(standings.survivors()))
    allowed = slice(None if escalate else _ROUNDS_FOR_ALL)
    probes = {name: _Probe(standings, rounds[allowed]) for name, rounds in _ROUNDS.items()}
    while any(probe.goes_on() for probe in probes.values()):
        for name, probe in probes.items():
            if probe.goes_on():
                audit.broken[name] += probe.run_round()
            if audit.broken[name]:  # such a model can be rough enough for rounding to mislead as well
                standings.search_exactly()
    audit.last_finds = sum(sum(probe.finds[-1:]) for probe in probes.values())
    return audit


class _Probe:
    """One kind of search. `finds` has the number of images that each of its rounds broke."""

    def __init__(self, standings: Standings, rounds: Sequence[Climb | RandomSearch]) -> None:
        self.standings = standings
        self.rounds = rounds
        self.finds: list[int] = []
        self._gains_ground = False  # its latest round broke an image, or clearly improved on one that was near failing
        self._rises = standings.rises()
        self._gains = torch.full_like(standings.margins, -torch.inf)  # the largest on each image, in rises

    def goes_on(self) -> bool:
        rounds_left = len(self.rounds) - len(self.finds)
        if not (rounds_left and self.standings.unbroken.any()):
            return False
        if len(self.finds) < _ROUNDS_FOR_ALL:
            return True
        if rounds_left == 1:
            return self.finds[-1] > _WORTH_THE_LAST_ROUND * len(self.standings.x)
        return self._gains_ground

    def run_round(self) -> int:
        standings = self.standings
        before = len(standings.survivors())
        nearest = self._nearest()
        to_beat = (standings.margins + _CLEAR_GAIN * self._rises + 2 * standings.rounding)[nearest]
        chosen = self._choose()
        for batch in standings.batches(chosen):
            rows = chosen[batch]
            points, margins = self._search(rows)
            gains = (margins - standings.margins[rows]) / self._rises[rows]
            self._gains[rows] = self._gains[rows].fmax(gains)
            standings.record(rows, points, margins)
        self.finds.append(before - len(standings.survivors()))
        self._gains_ground = bool(self.finds[-1] or (standings.margins[nearest] > to_beat).any())
        return self.finds[-1]

    def _distances(self, rows: Tensor) -> Tensor:
        return -self.standings.margins[rows] / self._rises[rows]

    def _nearest(self) -> Tensor:
        """Half of the sample. The gradient search has tried its hardest on these."""
        rows = self.standings.survivors()
        count = math.ceil(max(_SAMPLE_SHARE * len(rows), _SMALLEST_SAMPLE) / 2)
        return rows[self._distances(rows).argsort()[:count]]

    def _choose(self) -> Tensor:
        rows = self.standings.survivors()
        if not self.finds:
            return rows
        nearest = self._nearest()
        most_improved = rows[self._gains[rows].argsort(descending=True)[: len(nearest)]]
        reach = _SAFETY * self._gains.max() if self._gains_ground else -math.inf
        return torch.cat([nearest, most_improved, rows[self._distances(rows) < reach]]).unique()

    def _search(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        standings = self.standings
        plan = self.rounds[len(self.finds)]
        x = standings.x[rows]
        y = standings.y[rows]
        if isinstance(plan, RandomSearch):  # from where the gradient stopped, any gain at all is telling
            return plan.run(standings.approximate, x, y, standings.points[rows], standings.threat)
        summit = plan.run(standings.approximate, x, y, standings.threat.random_point(x), standings.threat)
        return summit.points, summit.margins
