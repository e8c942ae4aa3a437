"""What the networks share: normalisation inside the model, pooled features and one linear head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Normalise(nn.Module):
    """Per-channel standardisation. Its constants stay out of the state dict, so published checkpoints load strictly."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32), persistent=False)
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """`x` is [batch, channels, ...]; feature vectors have a channel for each feature."""
        shape = (1, -1, *[1] * (x.ndim - 2))
        return (x - self.mean.view(shape)) / self.std.view(shape)


class Network(nn.Module):
    """Takes images in [0, 1]. Subclasses define `encode`, and keep their last layer under the name `head_name`."""

    head_name = "linear"

    def __init__(self) -> None:
        super().__init__()
        self.normalise: nn.Module = nn.Identity()

    def encode(self, x: Tensor) -> Tensor:
        """From normalised images to features, [batch, width]."""
        raise NotImplementedError

    def features(self, x: Tensor) -> Tensor:
        """What the last layer sees, [batch, width]."""
        return self.encode(self.normalise(x))

    def classifier(self) -> nn.Module:
        """The last layer."""
        return self.get_submodule(self.head_name)

    def forward(self, x: Tensor) -> Tensor:
        """The logits, [batch, classes]."""
        return self.classifier()(self.features(x))


def conv3x3(inputs: int, outputs: int, stride: int = 1, padding: int = 1) -> nn.Conv2d:
    """A 3×3 convolution without bias."""
    return nn.Conv2d(inputs, outputs, 3, stride, padding, bias=False)


def conv1x1(inputs: int, outputs: int, stride: int) -> nn.Conv2d:
    """A 1×1 convolution without bias."""
    return nn.Conv2d(inputs, outputs, 1, stride, bias=False)


def initialise_convolutions(network: nn.Module) -> None:
    """He initialisation, by each convolution's fan-out."""
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out")


def global_pool(x: Tensor) -> Tensor:
    """From feature maps to their means, [batch, channels]."""
    return nn.functional.adaptive_avg_pool2d(x, 1).flatten(1)
