"""The network of the `sprint` recipe, shaped to learn the most in a CPU's minutes."""

from torch import Tensor, nn
from torch.nn import functional as F

from .base import Network, conv3x3

_GRID = 2  # the head sees where a feature is, which robust features depend on


class Sprinter(Network):
    """Patches, then two stages that each halve the image and add a residual convolution. SiLU throughout.

    `width` is the patches' number of channels, which each stage doubles.
    """

    def __init__(self, classes: int, channels: int, image_size: int, width: int = 32) -> None:
        super().__init__()
        patch = 2 if image_size > 16 else 1
        self.body = nn.Sequential(_layer(nn.Conv2d(channels, width, patch, stride=patch, bias=False)))
        for inputs, outputs in ((width, 2 * width), (2 * width, 4 * width)):
            self.body.append(_layer(conv3x3(inputs, outputs, stride=2)))
            self.body.append(_Residual(outputs))
        self.linear = nn.Linear(4 * width * _GRID**2, classes)

    def encode(self, x: Tensor) -> Tensor:
        """The mean of each feature in each quarter of the image."""
        return F.adaptive_avg_pool2d(self.body(x), _GRID).flatten(1)


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layer = _layer(conv3x3(channels, channels))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layer(x)


def _layer(convolution: nn.Conv2d) -> nn.Sequential:
    return nn.Sequential(convolution, nn.BatchNorm2d(convolution.out_channels), nn.SiLU())
