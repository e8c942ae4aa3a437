"""Gradient clipping, which adversarial training of transformers needs."""

from dataclasses import dataclass

from torch import nn

from ams_addon.contract.options import Positive
from ams_addon.training import Order, Part, Traits


@dataclass(eq=False)
class GradientClipping(Part, key="clipping"):
    """Scales the gradient down to a total length of at most `norm`."""

    norm: Positive = 1.0

    order = Order.CLIP_GRADIENTS
    traits = Traits(needs_labels=False)

    def edit_gradients(self) -> None:
        """Clip."""
        nn.utils.clip_grad_norm_(self.step.model.parameters(), self.norm)
