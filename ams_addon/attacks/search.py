"""The attack called "fast": a short search that spends its steps on the images nearest to failing."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ams_addon.attacks.losses import logit_of, margin, wrong_logits
from ams_addon.attacks.pgd import ascend
from ams_addon.attacks.threat import ThreatModel, per_sample
from ams_addon.contract.logits import Classifier, predict_in_chunks

_TARGETS = 9
_NEARLY_BROKEN = -0.1  # half precision may misjudge a margin by this much


@dataclass(frozen=True)
class _Round:
    steps: int
    first_step: float = 1.0  # in radii
    pairs_per_image: float = math.inf  # how many (image, target) pairs go on, for each unbroken image
    float32: bool = False


_OPENING = _Round(steps=3)
_SECOND_OPENING = _Round(steps=8, pairs_per_image=4)  # under ℓ2, three steps cannot tell which targets are nearest
_LATER_ROUNDS = (
    _Round(steps=15, pairs_per_image=1),
    _Round(steps=60, pairs_per_image=0.25),
    _Round(steps=30, first_step=0.25, pairs_per_image=0.08, float32=True),  # for a margin's last hundredths
)


@dataclass
class _Pairs:
    """Images, by row, that are each pushed towards a target class; with the best point and score so far."""

    images: Tensor
    targets: Tensor
    points: Tensor
    scores: Tensor

    def __getitem__(self, rows: Tensor) -> "_Pairs":
        return _Pairs(self.images[rows], self.targets[rows], self.points[rows], self.scores[rows])

    @staticmethod
    def joined(groups: list["_Pairs"]) -> "_Pairs":
        return _Pairs(**{name: torch.cat([vars(group)[name] for group in groups]) for name in vars(groups[0])})


def margin_search(
    approximate: Classifier, exact: Classifier, x: Tensor, y: Tensor, threat: ThreatModel, batch_size: int
) -> Tensor:
    """Adversarial examples, shaped like `x`, for the images that the search breaks. The others come back unchanged.

    Every image is pushed a few steps towards each of its likeliest wrong classes. The (image, target) pairs that come
    closest then get longer and longer runs. `approximate` may compute in half precision; only `exact` gives verdicts.
    """
    search = _Search(approximate, exact, x, y, threat, batch_size)
    pairs = search.open()
    for each in (_SECOND_OPENING, *_LATER_ROUNDS) if threat.norm == "L2" else _LATER_ROUNDS:
        pairs = search.nearest(pairs, each.pairs_per_image)
        search.push(pairs, each)
    return search.found


@dataclass
class _Search:
    approximate: Classifier
    exact: Classifier
    x: Tensor
    y: Tensor
    threat: ThreatModel
    batch_size: int

    def __post_init__(self) -> None:
        self.clean_logits = predict_in_chunks(self.exact, self.x, self.batch_size)
        self.unbroken = self.clean_logits.argmax(1) == self.y
        self.found = self.x.clone()

    def open(self) -> _Pairs:
        """Try each likely target in turn, on the images that the earlier targets left unbroken."""
        count = min(_TARGETS, self.clean_logits.shape[1] - 1)
        likeliest = wrong_logits(self.clean_logits, self.y).argsort(1, descending=True)[:, :count]
        groups = []
        for targets in likeliest.T:
            images = self.unbroken.nonzero()[:, 0]
            groups.append(_Pairs(images, targets[images], self.x[images], self.x.new_zeros(len(images))))
            self.push(groups[-1], _OPENING)
        return _Pairs.joined(groups)

    def nearest(self, pairs: _Pairs, pairs_per_image: float) -> _Pairs:
        alive = pairs[self.unbroken[pairs.images]]
        count = math.ceil(pairs_per_image * int(self.unbroken.sum()))
        return alive[alive.scores.argsort(descending=True)[:count]]

    def push(self, pairs: _Pairs, plan: _Round) -> None:
        """Improve the pairs' points and scores in place, and record the images that break."""
        first_step = plan.first_step * self.threat.eps * (2 if self.threat.norm == "L2" else 1)
        sizes = [first_step * (1 + math.cos(math.pi * step / plan.steps)) / 2 for step in range(plan.steps)]
        model = self.exact if plan.float32 else self.approximate
        for chunk in torch.arange(len(pairs.images), device=self.x.device).split(self.batch_size):
            rows = chunk[self.unbroken[pairs.images[chunk]]]
            if len(rows):
                pairs.points[rows], pairs.scores[rows] = self._climb(model, pairs[rows], sizes)
                self._record_breaks(pairs[rows[pairs.scores[rows] > _NEARLY_BROKEN]])

    def _climb(self, model: Classifier, pairs: _Pairs, sizes: list[float]) -> tuple[Tensor, Tensor]:
        """The best point on the way up the margin to the target, and its score. A misclassified point always wins."""
        labels = self.y[pairs.images]
        best = pairs.points
        best_score = torch.full_like(pairs.scores, -torch.inf)

        def targeted_margin(point: Tensor) -> Tensor:
            nonlocal best, best_score
            logits = model(point)
            gain = logit_of(logits, pairs.targets) - logit_of(logits, labels)
            overall = margin(logits.detach(), labels)
            score = torch.where(overall > 0, overall, gain.detach())
            best = torch.where(per_sample(score > best_score, like=point), point.detach(), best)
            best_score = torch.fmax(score, best_score)
            return gain

        last = ascend(targeted_margin, self.x[pairs.images], pairs.points, self.threat, sizes, check=False)
        with torch.no_grad():
            targeted_margin(last)
        return best, best_score

    def _record_breaks(self, pairs: _Pairs) -> None:
        if not len(pairs.images):
            return
        predicted = predict_in_chunks(self.exact, pairs.points, self.batch_size).argmax(1)
        fooled = pairs[predicted != self.y[pairs.images]]
        for image, point in zip(fooled.images.tolist(), fooled.points, strict=True):  # two pairs may share an image
            self.found[image] = point
            self.unbroken[image] = False
