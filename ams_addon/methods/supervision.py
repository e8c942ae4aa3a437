"""Changes to the supervised term, "ce". The attack keeps its own loss."""

from dataclasses import dataclass
from typing import Literal

import torch

from ams_addon.attacks.losses import logit_of
from ams_addon.contract.options import BelowOne, Positive
from ams_addon.training import Batch, Order, Part, Result


@dataclass(eq=False)
class GeneralisedCrossEntropy(Part, key="gce"):
    """(1 − p^q) / q in place of −log p (Zhang and Sabuncu, 2018), where p is the true class's probability.

    It gives up on hopeless examples, so a network that cannot fit them all makes more of the others robust. q rises
    linearly from 0, which is cross-entropy, to `power`. The term is scaled by 1 + 2q to keep its gradient's size.
    """

    power: Positive = 0.7

    order = Order.REPLACE_TARGETS

    def setup(self) -> None:
        """Keep q on the device, where a CUDA graph sees it change."""
        self._power_now = torch.zeros((), device=self.step.device)

    def begin_epoch(self) -> None:
        """Count the steps so far."""
        self._steps_done = (self.step.epoch - 1) * len(self.step.batches)

    def prepare(self, batch: Batch) -> None:
        """Raise q."""
        self._steps_done += 1
        self._power_now.fill_(self.power * self._steps_done / (self.step.epochs * len(self.step.batches)))

    def edit_loss(self, result: Result) -> None:
        """Replace the "ce" term."""
        log_p = logit_of(result.outputs[self.step.objective.supervised].log_softmax(1), result.batch.labels)
        q = self._power_now
        result.terms["ce"] = -(1 + 2 * q) * (q * log_p).expm1().mean() / q


@dataclass(eq=False)
class LabelSmoothing(Part, key="smoothing"):
    """Spreads `amount` of each label over "all" classes (as PyTorch does) or over the "others" (Pang et al., 2021)."""

    amount: BelowOne = 0.2
    over: Literal["others", "all"] = "others"

    order = Order.SMOOTH_TARGETS

    def edit_loss(self, result: Result) -> None:
        """Mix the "ce" term with the cross-entropy to a uniform label."""
        logits = result.outputs[self.step.objective.supervised]
        classes = logits.shape[1]
        uniform = self.amount if self.over == "all" else self.amount * classes / (classes - 1)
        result.terms["ce"] = (1 - uniform) * result.terms["ce"] - uniform * logits.log_softmax(1).mean()
