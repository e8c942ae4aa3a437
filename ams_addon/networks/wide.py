"""The two WideResNets in use: that of TRADES (ReLU) and that of the generated-data papers (Swish)."""

from collections import OrderedDict
from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional as F

from .base import Network, conv1x1, conv3x3, global_pool, initialise_convolutions


class WideResNet(Network):
    """The WideResNet of TRADES. `depth` is 10, 16, 22 and so on."""

    head_name = "fc"

    def __init__(self, classes: int, channels: int, depth: int, width: int) -> None:
        super().__init__()
        self.conv1 = conv3x3(channels, 16)
        self.block1, self.block2, self.block3 = _groups(_Block, "layer", depth, width)
        self.bn1 = nn.BatchNorm2d(64 * width)
        self.fc = nn.Linear(64 * width, classes)
        initialise_convolutions(self)
        nn.init.zeros_(self.fc.bias)

    def encode(self, x: Tensor) -> Tensor:
        """[batch, 64 × width]."""
        x = self.conv1(x)
        for group in (self.block1, self.block2, self.block3):
            x = group(x)
        return global_pool(self.bn1(x).relu_())


class SwishWideResNet(Network):
    """The WideResNet of Gowal et al. (2020). `depth` is 10, 16, 22 and so on."""

    head_name = "logits"

    def __init__(self, classes: int, channels: int, depth: int, width: int) -> None:
        super().__init__()
        self.init_conv = conv3x3(channels, 16)
        self.layer = nn.Sequential(*_groups(_SwishBlock, "block", depth, width))
        self.batchnorm = nn.BatchNorm2d(64 * width, momentum=0.01)
        self.logits = nn.Linear(64 * width, classes)
        initialise_convolutions(self)
        nn.init.zeros_(self.logits.bias)

    def encode(self, x: Tensor) -> Tensor:
        """[batch, 64 × width]."""
        x = self.layer(self.init_conv(x))
        return global_pool(F.silu(self.batchnorm(x)))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = conv3x3(inputs, outputs, stride)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.conv2 = conv3x3(outputs, outputs)
        self.convShortcut = conv1x1(inputs, outputs, stride) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        activated = self.bn1(x).relu_()
        skipped = x if self.convShortcut is None else self.convShortcut(activated)
        hidden = self.bn2(self.conv1(activated)).relu_()
        return skipped + self.conv2(hidden)


class _SwishBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.strided = stride > 1
        self.batchnorm_0 = nn.BatchNorm2d(inputs, momentum=0.01)
        self.conv_0 = conv3x3(inputs, outputs, stride, padding=0 if self.strided else 1)
        self.batchnorm_1 = nn.BatchNorm2d(outputs, momentum=0.01)
        self.conv_1 = conv3x3(outputs, outputs)
        self.shortcut = conv1x1(inputs, outputs, stride) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        activated = F.silu(self.batchnorm_0(x))
        padded = activated
        if self.strided:  # TensorFlow's "same" padding, with which the published weights were trained
            height, width = x.shape[2:]
            padded = F.pad(activated, (width % 2, 1, height % 2, 1))
        skipped = x if self.shortcut is None else self.shortcut(activated)
        hidden = F.silu(self.batchnorm_1(self.conv_0(padded)))
        return skipped + self.conv_1(hidden)


def _groups(block: Callable[[int, int, int], nn.Module], key: str, depth: int, width: int) -> list[nn.Module]:
    """`key` is the name under which the published checkpoints hold a group's blocks."""
    groups: list[nn.Module] = []
    for inputs, outputs, stride in ((16, 16 * width, 1), (16 * width, 32 * width, 2), (32 * width, 64 * width, 2)):
        blocks = [block(inputs, outputs, stride)]
        blocks += [block(outputs, outputs, 1) for _ in range((depth - 4) // 6 - 1)]
        groups.append(nn.Sequential(OrderedDict({key: nn.Sequential(*blocks)})))
    return groups
