"""How near each image has come to failing."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ams_addon.attacks.fast.climbing import Climb
from ams_addon.attacks.losses import margin
from ams_addon.attacks.threat import ThreatModel
from ams_addon.contract.logits import Classifier, predict_in_chunks

_IMAGES_COMPARED = 32
_TOLERABLE_ERROR = 0.05  # of the rise in the margin that one step brings
_SMALLEST_RISE = 1e-4  # of the clean margin


@dataclass
class Standings:
    """The images under attack, each with its best point so far and the margin there.

    Args:
        approximate: the model, perhaps in half precision. It searches, unless its rounding would drown the attack.
        exact: the model in float32. Only it gives verdicts.
        x: the clean inputs, [images, ...].
        y: their labels.
        threat: the ball and the bounds.
        batch_size: the most images in one pass.
    """

    approximate: Classifier
    exact: Classifier
    x: Tensor
    y: Tensor
    threat: ThreatModel
    batch_size: int

    def __post_init__(self) -> None:
        self.rounding = self._check_approximation()
        logits = predict_in_chunks(self.approximate, self.x, self.batch_size)
        self.classes = logits.shape[1]
        self.points = self.x.clone()
        self.clean_margins = margin(logits, self.y)
        self.margins = self.clean_margins.clone()
        self.unbroken = torch.ones_like(self.y, dtype=torch.bool)

    def survivors(self) -> Tensor:
        """The rows of the images that are not broken."""
        return self.unbroken.nonzero()[:, 0]

    def rises(self) -> Tensor:
        """How far the margin has risen from the clean image's, [images]: the unit in which nearness is measured.

        It is at least the survivors' median, so that an image on which the search stalled does not look safe.
        """
        rises = self.margins - self.clean_margins
        typical = rises[self.unbroken].nanmedian().nan_to_num(0.0)
        return rises.fmax(typical).fmax(_SMALLEST_RISE * self.clean_margins.abs()).clamp(min=1e-30)

    def batches(self, rows: Tensor) -> Iterator[Tensor]:
        """Positions in `rows`, a batch at a time, less the images that have been broken meanwhile."""
        for positions in torch.arange(len(rows), device=rows.device).split(self.batch_size):
            standing = positions[self.unbroken[rows[positions]]]
            if len(standing):
                yield standing

    def record(self, rows: Tensor, points: Tensor, margins: Tensor) -> None:
        """Keep the points that improve on their image's best, and judge those near failing. Rows may repeat."""
        margins = margins.nan_to_num(-torch.inf)
        fooled = torch.zeros_like(margins, dtype=torch.bool)
        near = margins >= -2 * self.rounding
        if near.any():
            logits = predict_in_chunks(self.exact, points[near], self.batch_size)
            margins[near] = margin(logits, self.y[rows[near]])
            fooled[near] = logits.argmax(1) != self.y[rows[near]]
        merits = torch.where(fooled, torch.inf, margins)
        best = self.margins.clamp(max=0).scatter_reduce(0, rows, merits, "amax")
        # One winner an image: two writes to the same row could mix their pixels.
        winners = (merits == best[rows]).nonzero()[:, 0]
        winner_of = torch.full_like(self.y, -1).scatter_reduce(0, rows[winners], winners, "amax")
        winners = winner_of[winner_of >= 0]
        self.points[rows[winners]] = points[winners]
        self.margins[rows[winners]] = margins[winners]
        self.unbroken[rows[fooled]] = False

    def search_exactly(self) -> None:
        """Give up half precision, and with it the margins that it has reported."""
        if self.approximate is not self.exact:
            self.approximate = self.exact
            self.rounding = 0.0
            self.margins = margin(predict_in_chunks(self.exact, self.points, self.batch_size), self.y)

    def _check_approximation(self) -> float:
        """The largest error in a margin that is seen from the model that will search."""
        if self.approximate is self.exact:
            return 0.0
        few = slice(min(_IMAGES_COMPARED, self.batch_size))
        x = self.x[few]
        y = self.y[few]
        summit = Climb(steps=1).run(self.exact, x, y, x, self.threat)
        with torch.no_grad():
            errors = (margin(self.approximate(summit.points), y) - summit.margins).abs()
            rises = summit.margins - margin(self.exact(x), y)
        if errors.median() < _TOLERABLE_ERROR * rises.median():
            return errors.max().item()
        self.approximate = self.exact
        return 0.0
