"""Label smoothing of the supervised term. The attack keeps hard labels."""

from dataclasses import dataclass
from typing import Literal

from ams_addon.training import Part, Result


@dataclass(eq=False)
class LabelSmoothing(Part, key="smoothing"):
    """Spreads `amount` of each label over "all" classes (as PyTorch does) or over the "others" (Pang et al., 2021)."""

    amount: float = 0.2
    over: Literal["others", "all"] = "others"
    order = 25

    def __post_init__(self) -> None:
        if not 0 <= self.amount < 1:
            raise ValueError(f"The amount of smoothing must be at least 0 and below 1, not {self.amount}.")

    def edit_loss(self, result: Result) -> None:
        logits = result.outputs[self.step.objective.supervised]
        classes = logits.shape[1]
        uniform = self.amount if self.over == "all" else self.amount * classes / (classes - 1)
        result.terms["ce"] = (1 - uniform) * result.terms["ce"] - uniform * logits.log_softmax(1).mean()
