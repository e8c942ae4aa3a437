"""ResNet-18 for small images, in its original and its pre-activation form."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from .base import Network, conv1x1, conv3x3, global_pool, initialise_convolutions

_GROUPS = ((64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2))  # input width, width, stride


class ResNet18(Network):
    """The CIFAR ResNet-18: a 3×3 stem and no max-pooling."""

    def __init__(self, classes: int, channels: int) -> None:
        super().__init__()
        self.conv1 = conv3x3(channels, 64)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = _groups(_Block)
        self.linear = nn.Linear(512, classes)
        initialise_convolutions(self)

    def encode(self, x: Tensor) -> Tensor:
        """[batch, 512]."""
        x = self.bn1(self.conv1(x)).relu_()
        for group in (self.layer1, self.layer2, self.layer3, self.layer4):
            x = group(x)
        return global_pool(x)


class PreActResNet18(Network):
    """The network of Rice et al. (2020), with BatchNorm and an activation before pooling."""

    def __init__(self, classes: int, channels: int, *, swish: bool = False) -> None:
        super().__init__()
        self.conv1 = conv3x3(channels, 64)
        self.layer1, self.layer2, self.layer3, self.layer4 = _groups(partial(_PreActBlock, swish=swish))
        self.bn = nn.BatchNorm2d(512)
        self.activation = _activation(swish=swish)
        self.linear = nn.Linear(512, classes)

    def encode(self, x: Tensor) -> Tensor:
        """[batch, 512]."""
        x = self.conv1(x)
        for group in (self.layer1, self.layer2, self.layer3, self.layer4):
            x = group(x)
        return global_pool(self.activation(self.bn(x)))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = conv3x3(inputs, outputs, stride)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = conv3x3(outputs, outputs)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential()
        if inputs != outputs:
            self.shortcut.extend([conv1x1(inputs, outputs, stride), nn.BatchNorm2d(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.bn1(self.conv1(x)).relu_()
        return (self.bn2(self.conv2(hidden)) + self.shortcut(x)).relu_()


class _PreActBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, *, swish: bool) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = conv3x3(inputs, outputs, stride)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.conv2 = conv3x3(outputs, outputs)
        self.shortcut = nn.Sequential(conv1x1(inputs, outputs, stride)) if inputs != outputs else None
        self.activation = _activation(swish=swish)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activation(self.bn1(x))
        residual = self.conv2(self.activation(self.bn2(self.conv1(activated))))
        return residual + (x if self.shortcut is None else self.shortcut(activated))


def _activation(*, swish: bool) -> nn.Module:
    return nn.SiLU() if swish else nn.ReLU(inplace=True)


def _groups(block: Callable[[int, int, int], nn.Module]) -> list[nn.Module]:
    return [nn.Sequential(block(inputs, width, stride), block(width, width, 1)) for inputs, width, stride in _GROUPS]
