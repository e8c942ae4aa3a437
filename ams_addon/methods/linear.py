"""Training only a network's last layer, on clean images (no attack steps) or on adversarial ones."""

from typing import Any

import torch
from torch import nn

from ams_addon.isolation import set_mode
from ams_addon.methods.objectives import PGDAT
from ams_addon.training import Batch, Result
from ams_addon.training.parts import Lesson


class _Features(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model.features(x)


class LinearProbe(PGDAT, key="linear"):
    """PGD-AT on a frozen encoder. The model must offer `features(x)` and `classifier()`.

    The encoder's weights and BatchNorm statistics never change. AMS's teachers are then copies of the last layer
    alone, and share the student's features.
    """

    def setup(self) -> None:
        model: Any = self.step.model
        self._encoder, self._head = _Features(model), model.classifier()
        model.requires_grad_(False)
        self._head.requires_grad_(True)

    def begin_epoch(self) -> None:
        set_mode(self.step.model, training=False)

    def forward(self, batch: Batch) -> Result:
        with torch.no_grad():
            features = self.step.engine.run(self._encoder, batch["x_adv"])
        return self.score(batch, self._head(features), features=features)

    def student(self) -> nn.Module:
        return self._head

    def lesson(self, result: Result) -> Lesson:
        return Lesson(result.outputs["features"], [result.outputs["logits_adv"]], [result.batch.labels])
