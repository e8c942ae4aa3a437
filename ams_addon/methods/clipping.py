"""Gradient clipping, which adversarial training of transformers needs."""

from dataclasses import dataclass

from torch import nn

from ams_addon.training import Part


@dataclass(eq=False)
class GradientClipping(Part, key="clipping"):
    """Scales the gradient down to a total length of at most `norm`."""

    norm: float = 1.0
    order = 90

    def edit_gradients(self) -> None:
        nn.utils.clip_grad_norm_(self.step.parameters, self.norm)
