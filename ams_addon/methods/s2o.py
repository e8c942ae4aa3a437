"""S²O (Jin et al., 2022) as its authors released it, which differs from their paper.

The paper penalises correlations between weights. The released code, on which the published figures rest, is label
smoothing whose targets come from the batch's logits.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ams_addon.loss import kl_divergence
from ams_addon.training import Part, Result


def s2o_targets(logits: Tensor, diagonal: float = 0.2) -> Tensor:
    """A target distribution per class: `diagonal` on itself, the rest mostly on the classes least like it."""
    with torch.autocast(logits.device.type, enabled=False):
        likeness = (logits.detach().T @ logits.detach()).abs()
    others = 1 - torch.eye(len(likeness), dtype=likeness.dtype, device=likeness.device)
    room = (likeness.amax(1, keepdim=True) - likeness) * others
    room = torch.where(room.sum(1, keepdim=True) > 0, room, others)  # the released code gives NaN here
    return diagonal * (1 - others) + (1 - diagonal) * room / room.sum(1, keepdim=True)


def s2o_loss(logits_clean: Tensor, logits_adv: Tensor, labels: Tensor, diagonal: float = 0.2) -> Tensor:
    """The released S²O term. Use it as `(1 - w) * cross_entropy + w * s2o_loss(...)`."""
    sides = [logits.to(torch.promote_types(logits.dtype, torch.float32)) for logits in (logits_clean, logits_adv)]
    losses = [kl_divergence(s2o_targets(logits, diagonal)[labels].log(), logits.log_softmax(1)) for logits in sides]
    return torch.stack(losses).mean()


@dataclass(eq=False)
class S2OPart(Part, key="s2o"):
    """Gives the share `weight` of the supervised loss to the released S²O term."""

    weight: float = 0.3
    diagonal: float = 0.2
    order = 30

    def __post_init__(self) -> None:
        if not (0 <= self.weight <= 1 and 0 <= self.diagonal <= 1):
            raise ValueError("S²O's weight and diagonal lie between 0 and 1.")

    def edit_loss(self, result: Result) -> None:
        clean = self.step.objective.clean_logits(result)
        result.scale(("ce", "boost"), 1 - self.weight)
        term = s2o_loss(clean, result.outputs["logits_adv"], result.batch.labels, self.diagonal)
        result.terms["s2o"] = self.weight * term
