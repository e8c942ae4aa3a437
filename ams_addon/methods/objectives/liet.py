"""LIET: one-step training from a start that carries the label's own pattern."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ams_addon.attacks import PGD, ascend
from ams_addon.attacks.losses import cross_entropy
from ams_addon.attacks.pgd import input_gradient
from ams_addon.contract.errors import UserError
from ams_addon.contract.options import BelowOne, Count, NonNegative, checked
from ams_addon.loss import kl_divergence
from ams_addon.methods.objectives.pgd import PGDAT
from ams_addon.runtime.engine import AttackMode
from ams_addon.training import Batch, Result, Traits

_REPLACED_SHARES = (0.1, 0.5)  # of a pattern, by noise


class LIET(PGDAT, key="liet"):
    """Cross-entropy on the adversarial batch, plus the Jensen-Shannon divergence between it and the attack's start.

    A class's pattern is the steepest step of its loss at a grey image. The start adds or subtracts the label's pattern,
    part of it replaced by noise.

    Args:
        attack: its steps go on from that start. As published, one step of the whole radius.
        weight: of the divergence in the last epoch. It rises linearly.
        smoothing: the share of each label that is spread at random over the other classes.
        refresh: steps between new patterns.
        attack_mode: see `PGDAT`.
    """

    traits = Traits(attacks=1, passes=6)

    @checked
    def __init__(
        self,
        attack: PGD,
        weight: NonNegative = 100.0,
        smoothing: BelowOne = 0.6,
        refresh: Count = 20,
        *,
        attack_mode: AttackMode = "batch",
    ) -> None:
        if not isinstance(attack, PGD) or not attack.threat.is_bounded:
            raise UserError("LIET needs our PGD, under a threat model with bounds: its patterns start from mid-range.")
        super().__init__(attack, attack_mode=attack_mode)
        self.weight = weight
        self.smoothing = smoothing
        self.refresh = refresh

    def setup(self) -> None:
        """Keep the weight on the device, where a CUDA graph sees it change."""
        self._weight_now = torch.zeros((), device=self.step.device)

    def begin_epoch(self) -> None:
        """Raise the weight. Each epoch begins with new patterns, so a checkpoint needs none."""
        self._weight_now.fill_(self.weight * self.step.epoch / self.step.epochs)
        self._steps_done = 0

    def prepare(self, batch: Batch) -> None:
        """Put each label's pattern into the batch."""
        if self._steps_done % self.refresh == 0:
            self._patterns = self._make_patterns(batch.x)
        self._steps_done += 1
        batch.extras["pattern"] = self._patterns[batch.labels]

    def craft(self, batch: Batch) -> dict[str, Tensor]:
        """The start, "x_start", and the attack's steps from it, "x_adv"."""
        attack = self.current_attack()
        threat = attack.threat
        x = batch.x
        replaced = torch.rand_like(x) < x.new_empty(()).uniform_(*_REPLACED_SHARES)
        move = torch.where(replaced, threat.random_move(x), threat.eps * batch["pattern"])
        sign = torch.where(torch.rand((), device=x.device) < 0.5, -1.0, 1.0)
        start = threat.projection(x)(x + sign * move)
        with self.step.engine.for_attack(self.attack_mode) as model:
            loss_at = self.attack_loss_at(model, batch)
            x_adv = ascend(loss_at, x, start, threat, [attack.step_length] * attack.steps, check=False)
        return {"x_start": start, "x_adv": x_adv}

    def attack_target(self, model: Any, batch: Batch) -> Any:
        """The cross-entropy to smoothed labels."""
        return lambda logits: F.cross_entropy(logits, self._smoothed(batch.labels, logits), reduction="none")

    def forward(self, batch: Batch) -> Result:
        """Two training passes, with gradient through both."""
        start = self.step.engine(batch["x_start"]).log_softmax(1)
        logits = self.step.engine(batch["x_adv"])
        result = self.supervised_result(batch, logits_adv=logits)
        result.terms["ce"] = F.cross_entropy(logits, self._smoothed(batch.labels, logits))
        adversarial = logits.log_softmax(1)
        middle = torch.logaddexp(start, adversarial) - math.log(2)
        divergence = (kl_divergence(start, middle) + kl_divergence(adversarial, middle)) / 2
        result.terms["js"] = self._weight_now * divergence.mean()
        return result

    def _make_patterns(self, x: Tensor) -> Tensor:
        """Unit steps, [classes, ...]."""
        threat = self.current_attack().threat
        grey = torch.full_like(x[:1], sum(threat.bounds) / 2)
        with self.step.engine.for_attack() as model:
            classes = torch.arange(model(grey).shape[1], device=x.device)

            def gradient(labels: Tensor) -> Tensor:
                greys = grey.expand(len(labels), *grey.shape[1:])
                return input_gradient(lambda point: cross_entropy(model(point), labels), greys)

            return threat.direction(torch.cat(list(map(gradient, classes.split(len(x))))))

    def _smoothed(self, labels: Tensor, logits: Tensor) -> Tensor:
        others = torch.rand_like(logits).add_(1e-6).scatter(1, labels[:, None], 0.0)
        return (self.smoothing * others / others.sum(1, keepdim=True)).scatter(1, labels[:, None], 1 - self.smoothing)
