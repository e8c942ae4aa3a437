"""S²O (Jin et al., 2022) as its authors released it, which differs from their paper.

The paper penalises correlations between weights. The released code, on which the published figures rest, is label
smoothing whose targets come from the batch's logits.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ams_addon.contract.logits import at_least_float32
from ams_addon.contract.options import Fraction, check_option
from ams_addon.loss import kl_divergence
from ams_addon.training import Order, Part, Result, Traits


def s2o_targets(logits: Tensor, diagonal: float = 0.2) -> Tensor:
    """A target per class, [classes, classes]: `diagonal` on itself, the rest mostly on the classes least like it."""
    with torch.autocast(logits.device.type, enabled=False):
        likeness = (logits.detach().T @ logits.detach()).abs()
    others = 1 - torch.eye(len(likeness), dtype=likeness.dtype, device=likeness.device)
    unlikeness = (likeness.amax(1, keepdim=True) - likeness) * others
    unlikeness = torch.where(unlikeness.sum(1, keepdim=True) > 0, unlikeness, others)  # the released code gives NaN
    return diagonal * (1 - others) + (1 - diagonal) * unlikeness / unlikeness.sum(1, keepdim=True)


def s2o_loss(logits_clean: Tensor, logits_adv: Tensor, labels: Tensor, diagonal: Fraction = 0.2) -> Tensor:
    """The released S²O term, a scalar, from two sets of logits [batch, classes] and class indices [batch].

    Example:
        loss = 0.9 * F.cross_entropy(logits_adv, y) + 0.1 * s2o_loss(logits_clean, logits_adv, y)
    """
    check_option("diagonal", diagonal, Fraction)
    losses = []
    for logits in map(at_least_float32, (logits_clean, logits_adv)):
        targets = s2o_targets(logits, diagonal)[labels]
        losses.append(kl_divergence(targets.log(), logits.log_softmax(1)))
    return torch.stack(losses).mean()


@dataclass(eq=False)
class S2OPart(Part, key="s2o"):
    """Gives the share `weight` of the supervised loss to `s2o_loss`."""

    weight: Fraction = 0.3
    diagonal: Fraction = 0.2

    order = Order.SHARE_SUPERVISED_TERM
    traits = Traits(passes=1)

    def edit_loss(self, result: Result) -> None:
        """Scale the supervised terms down, and add its own."""
        clean = self.step.objective.clean_logits(result)
        result.scale(("ce", "boost"), 1 - self.weight)
        term = s2o_loss(clean, result.outputs["logits_adv"], result.batch.labels, self.diagonal)
        result.terms["s2o"] = self.weight * term
