"""Training only a network's last layer, on clean images (no attack steps) or on adversarial ones."""

from typing import Any

import torch
from torch import Tensor, nn

from ams_addon.contract.errors import UserError
from ams_addon.isolation import set_mode
from ams_addon.methods.objectives.pgd import PGDAT
from ams_addon.training import Batch, Result, Traits
from ams_addon.training.parts import DistillationInputs


class LinearProbe(PGDAT, key="linear"):
    """PGD-AT on a frozen encoder. The model must offer `features(x)` and `classifier()`.

    The encoder's weights and BatchNorm statistics never change. AMS's teachers are then copies of the last layer
    alone, and share the student's features.
    """

    traits = Traits(attacks=1, passes=1, trains_new_head=True)

    def setup(self) -> None:
        """Freeze all but the last layer."""
        model: Any = self.step.model
        self._encoder = _Encoder(model)
        self._head = last_layer(model)
        model.requires_grad_(requires_grad=False)
        self._head.requires_grad_()

    def begin_epoch(self) -> None:
        """Keep BatchNorm on its running statistics."""
        set_mode(self.step.model, training=False)

    def forward(self, batch: Batch) -> Result:
        """The encoder without gradient, then the last layer."""
        with torch.no_grad():
            features = self.step.engine.run(self._encoder, batch["x_adv"])
        return self.supervised_result(batch, features=features, logits_adv=self._head(features))

    def student(self) -> nn.Module:
        """The last layer."""
        return self._head

    def distillation_inputs(self, result: Result) -> DistillationInputs:
        """Teachers see the student's features."""
        return DistillationInputs(result.outputs["features"], result.outputs["logits_adv"], result.batch.labels)


def last_layer(model: Any) -> nn.Module:
    """The model's `classifier()`, for whatever trains or replaces it alone."""
    offers_both = callable(getattr(model, "features", None)) and not isinstance(model.features, nn.Module)
    head = model.classifier() if offers_both and hasattr(model, "classifier") else None
    if not isinstance(head, nn.Module):
        raise UserError("This needs a model with the methods features(x) and classifier(), and a single last layer.")
    return head


class _Encoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model.features(x)
