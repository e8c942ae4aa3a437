"""Notices catastrophic overfitting: a model that has learned to beat its short training attack, and no other."""

from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from ams_addon.attacks import PGD
from ams_addon.contract.logits import Classifier
from ams_addon.data.batch import Batch
from ams_addon.isolation import forked_randomness
from ams_addon.runtime import ranks
from ams_addon.runtime.engine import Engine

_IMAGES = 128
_CHECKING_STEPS = 7
_SMALLEST_GAP = 0.1
_LARGEST_SHARE_LEFT = 0.5


@dataclass(frozen=True)
class Collapse:
    """The shares of recent training images that withstand the training attack, and a longer one as well."""

    own: float
    stronger: float

    def __str__(self) -> str:
        return f"{self.own:.0%} of recent images withstand the training attack, and {self.stronger:.0%} a longer one"


class CollapseCheck:
    """Keeps the last batches of an epoch, on which it sets the training attack against a longer one."""

    def __init__(self, batch_size: int) -> None:
        self._recent: deque[Batch] = deque(maxlen=1 + _IMAGES // batch_size)

    def see(self, batch: Batch) -> None:
        """Remember the batch."""
        self._recent.append(batch)

    def run(self, engine: Engine, attack: PGD) -> Collapse | None:
        """None if the model is sound. All ranks get the same answer, and the run's random state is left alone."""
        x = torch.cat([batch.x for batch in self._recent])[-_IMAGES:]
        y = torch.cat([batch.labels for batch in self._recent])[-_IMAGES:]
        standing = [torch.ones_like(y, dtype=torch.bool)]
        # Broken images stay in the batch: cuDNN would tune itself anew for each size.
        with forked_randomness(0), engine.for_attack() as model:
            for each in (attack, PGD(attack.threat, _CHECKING_STEPS)):
                standing.append(standing[-1] & _withstand(model, each, x, y))
        images, own, stronger = ranks.total(torch.stack(standing).sum(1)).tolist()
        # The second bound keeps a handful of images from raising the alarm.
        is_clear = own - stronger > max(_SMALLEST_GAP * images, 10)
        return Collapse(own / images, stronger / images) if is_clear and stronger < _LARGEST_SHARE_LEFT * own else None


def _withstand(model: Classifier, attack: PGD, x: Tensor, y: Tensor) -> Tensor:
    x_adv = attack(model, x, y)
    with torch.no_grad():
        return model(x_adv).argmax(1) == y
