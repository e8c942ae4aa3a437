"""Someone else's network behind our contract: inputs in [0, 1], and logits out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .base import Network, Normalise

# `state_dict()` records this, which tells a saved TimmClassifier from another wrapper that calls its network `net`.
TIMM_CLASSIFIER_MARK = 1001


class TimmClassifier(Network):
    """Normalises, resizes if the architecture insists on a size, and calls timm's model, which is `net`."""

    _version = TIMM_CLASSIFIER_MARK

    def __init__(self, net: Any, resize: int | None, channels: int) -> None:
        super().__init__()
        self.net = net
        self.resize = resize
        mean = list(net.pretrained_cfg["mean"])
        std = list(net.pretrained_cfg["std"])
        if channels != len(mean):
            mean = [sum(mean) / len(mean)]
            std = [sum(std) / len(std)]
        self.normalise = Normalise(mean, std)

    def forward(self, x: Tensor) -> Tensor:
        """The logits, [batch, classes]."""
        return self.net(self.resized(self.normalise(x)))

    def encode(self, x: Tensor) -> Tensor:
        """What timm calls the pre-logits."""
        return self.net.forward_head(self.net.forward_features(self.resized(x)), pre_logits=True)

    def classifier(self) -> nn.Module:
        """The last layer. A distilled model has two, which come as a tuple."""
        return self.net.get_classifier()

    def resized(self, x: Tensor) -> Tensor:
        """`x` at the size that `net` takes."""
        return x if self.resize is None else F.interpolate(x, size=self.resize, mode="bilinear")


class Reordered(nn.Module):
    """A classifier whose logits are picked, and put in order, by their `columns`."""

    columns: Tensor

    def __init__(self, model: nn.Module, columns: Sequence[int]) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("columns", torch.tensor(columns))

    def forward(self, x: Tensor) -> Tensor:
        """The logits, [batch, columns]."""
        return self.model(x)[:, self.columns]
