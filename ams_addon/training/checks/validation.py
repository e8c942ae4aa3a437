"""Accuracy on held-out images, and the choice of the best checkpoint by it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ams_addon.attacks import PGD, ThreatModel
from ams_addon.attacks.attacker import Attacker
from ams_addon.contract.errors import UserError
from ams_addon.contract.inputs import as_floats
from ams_addon.contract.labels import class_indices
from ams_addon.contract.logits import Classifier, predict_in_chunks
from ams_addon.evaluation.statistics import is_imbalanced
from ams_addon.isolation import eval_mode
from ams_addon.runtime import ranks
from ams_addon.runtime.engine import Engine
from ams_addon.runtime.hardware import full_float32
from ams_addon.training.log import LogLine

_CLEARLY_LEARNED = 0.1  # of the way from chance to a perfect score


class Validation:
    """Held-out `(x, y)`, scored clean and under PGD-20. The attack is accelerated; the verdicts are float32."""

    def __init__(self, data: tuple[Any, Any], threat: ThreatModel | None) -> None:
        if threat is None:
            raise UserError(
                "Validation needs the attack's threat model, and this attack does not state one. "
                "Give it to the objective: threat=ThreatModel(norm, eps)."
            )
        if not isinstance(data, tuple | list) or len(data) != 2:
            raise UserError(f"validation must be (x, y), not a {type(data).__name__}.")
        self.x = torch.as_tensor(data[0])
        self.y = class_indices(data[1], name="The validation labels").cpu()
        if len(self.x) != len(self.y) or not len(self.y):
            raise UserError(f"There are {len(self.x)} validation images and {len(self.y)} labels.")
        self._attack = PGD(threat, steps=20)
        self._class_sizes = self.y.bincount()

    def run(self, attacker: Attacker, batch_size: int) -> dict[str, float]:
        """The log's `val_` entries for the attacker's model. The ranks share the images."""
        engine = attacker.engine
        device = attacker.device
        share = slice(ranks.rank(), None, ranks.world_size())
        x = as_floats(self.x[share].to(device))
        y = self.y[share].to(device)
        plain = Engine(engine.model, channels_last=engine.channels_last)
        with eval_mode(engine.model), full_float32():
            clean = predict_in_chunks(plain, x, batch_size).argmax(1) == y
            robust = torch.zeros_like(clean)
            for rows in clean.nonzero()[:, 0].split(batch_size):  # a misclassified image needs no attack
                if len(rows):
                    robust[rows] = self._survive(attacker, plain, x[rows], y[rows], batch_size)

        entries = {}
        present = self._class_sizes > 0
        for name, correct in (("clean", clean), ("pgd20", robust)):
            counts = ranks.total(y[correct].bincount(minlength=len(present))).cpu()
            entries[f"val_{name}"] = int(counts.sum()) / len(self.y)
            entries[f"val_balanced_{name}"] = (counts[present] / self._class_sizes[present]).mean().item()
        return entries

    def merit(self, line: LogLine, *, defended: bool) -> tuple[bool, bool, float]:
        """Higher is better. A model that has learned beats one that names a single class, however robust that is.

        A model that is not `defended` is judged by its clean accuracy.
        """
        chance = 1 / int((self._class_sizes > 0).sum())
        above_chance = line.get("val_balanced_clean", line["val_clean"]) - chance
        measure = "pgd20" if defended else "clean"
        entries: Any = line
        score = entries[f"val_{measure}"]
        if is_imbalanced(self.y.numpy()):
            score = entries.get(f"val_balanced_{measure}", score)
        return above_chance > _CLEARLY_LEARNED * (1 - chance), above_chance > 1e-6, score

    def _survive(self, attacker: Attacker, plain: Classifier, x: Tensor, y: Tensor, batch_size: int) -> Tensor:
        count = len(x)
        if x.is_cuda:  # each size of the last batch would need its own graph, and its own tuning of cuDNN
            filled = torch.arange(batch_size, device=x.device) % count
            x = x[filled]
            y = y[filled]
        x_adv = attacker(partial(self._attack, check=False), x, y, self._attack)
        return (predict_in_chunks(plain, x_adv, batch_size).argmax(1) == y)[:count]
