"""Label smoothing of the supervised term. The attack keeps hard labels."""

from dataclasses import dataclass
from typing import Literal

from ams_addon.contract.options import BelowOne
from ams_addon.training import Order, Part, Result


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
