"""Someone else's network behind our contract: inputs in [0, 1], and logits out."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .base import Network, Normalise

# `state_dict()` records this, which tells a saved TimmClassifier from another wrapper that calls its network `net`.
TIMM_CLASSIFIER_MARK = 1001


def call_builder(builder: Callable[..., Any], classes: int) -> Any:
    """Call a user's `build(num_classes)`, which may also take that under another name, or not at all."""
    parameters = inspect.signature(builder).parameters
    if "num_classes" in parameters:
        return builder(num_classes=classes)
    return builder(classes) if parameters else builder()


class Wrapped(Network):
    """Normalises, gives `net` any size and channels that it insists on, and takes the logits from its output."""

    def __init__(self, net: Any, resize: int | None = None, channels: int | None = None) -> None:
        super().__init__()
        self.net = net
        self.resize = resize
        self.channels = channels

    def forward(self, x: Tensor) -> Tensor:
        """The logits, [batch, classes]."""
        output = self.net(self.resized(self.normalise(x)))
        return output["logits"] if isinstance(output, dict) else getattr(output, "logits", output)

    def encode(self, x: Tensor) -> Tensor:
        """The features of `net`, if it offers them."""
        return self.net.features(self.resized(x))

    def classifier(self) -> Any:
        """The last layer of `net`, if it offers that; else None."""
        offers_it = inspect.ismethod(getattr(self.net, "classifier", None))
        return self.net.classifier() if offers_it else None

    def resized(self, x: Tensor) -> Tensor:
        """`x` as `net` takes it."""
        if self.channels is not None and x.shape[1] == 1:
            x = x.expand(-1, self.channels, -1, -1)
        return x if self.resize is None else F.interpolate(x, size=self.resize, mode="bilinear")


class TimmClassifier(Wrapped):
    """Normalises, resizes if the architecture insists on a size, and calls timm's model, which is `net`."""

    _version = TIMM_CLASSIFIER_MARK

    def __init__(self, net: Any, resize: int | None, channels: int) -> None:
        super().__init__(net, resize)
        mean = list(net.pretrained_cfg["mean"])
        std = list(net.pretrained_cfg["std"])
        if channels != len(mean):
            mean = [sum(mean) / len(mean)]
            std = [sum(std) / len(std)]
        self.normalise = Normalise(mean, std)

    def encode(self, x: Tensor) -> Tensor:
        """What timm calls the pre-logits."""
        return self.net.forward_head(self.net.forward_features(self.resized(x)), pre_logits=True)

    def classifier(self) -> nn.Module:
        """The last layer. A distilled model has two, which come as a tuple."""
        return self.net.get_classifier()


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
