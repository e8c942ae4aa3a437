"""The two WideResNets in use: that of TRADES (ReLU) and that of the generated-data papers (Swish)."""

from collections import OrderedDict
from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional as F

from ams_adapters.networks.base import Network, conv1x1, conv3x3, initialise_convolutions, pool


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), conv3x3(inputs, outputs, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(outputs), conv3x3(outputs, outputs)
        self.convShortcut = conv1x1(inputs, outputs, stride) if inputs != outputs else None

    def forward(self, x: Tensor) -> Tensor:
        activated = self.bn1(x).relu_()
        skipped = x if self.convShortcut is None else self.convShortcut(activated)
        return skipped + self.conv2(self.bn2(self.conv1(activated)).relu_())


class _SwishBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.batchnorm_0 = nn.BatchNorm2d(inputs, momentum=0.01)
        self.conv_0 = conv3x3(inputs, outputs, stride, padding=int(stride == 1))
        self.batchnorm_1, self.conv_1 = nn.BatchNorm2d(outputs, momentum=0.01), conv3x3(outputs, outputs)
        self.shortcut = conv1x1(inputs, outputs, stride) if inputs != outputs else None
        self.strided = stride > 1

    def forward(self, x: Tensor) -> Tensor:
        activated = F.silu(self.batchnorm_0(x))
        padded = activated
        if self.strided:  # TensorFlow's "same" padding, with which the published weights were trained
            rows, columns = x.shape[2] % 2, x.shape[3] % 2
            padded = F.pad(activated, (columns, 1, rows, 1))
        skipped = x if self.shortcut is None else self.shortcut(activated)
        return skipped + self.conv_1(F.silu(self.batchnorm_1(self.conv_0(padded))))


def _groups(block: Callable[[int, int, int], nn.Module], key: str, depth: int, width: int) -> list[nn.Module]:
    if depth < 10 or (depth - 4) % 6:
        raise ValueError(f"A WideResNet's depth is 10, 16, 22, 28, 34 and so on, not {depth}.")
    groups: list[nn.Module] = []
    for inputs, outputs, stride in ((16, 16 * width, 1), (16 * width, 32 * width, 2), (32 * width, 64 * width, 2)):
        blocks = [block(inputs, outputs, stride), *(block(outputs, outputs, 1) for _ in range((depth - 4) // 6 - 1))]
        groups.append(nn.Sequential(OrderedDict({key: nn.Sequential(*blocks)})))
    return groups


class WideResNet(Network):
    head_name = "fc"

    def __init__(self, classes: int, channels: int, depth: int, width: int) -> None:
        super().__init__()
        self.conv1 = conv3x3(channels, 16)
        self.block1, self.block2, self.block3 = _groups(_Block, "layer", depth, width)
        self.bn1, self.fc = nn.BatchNorm2d(64 * width), nn.Linear(64 * width, classes)
        initialise_convolutions(self)
        nn.init.zeros_(self.fc.bias)

    def encode(self, x: Tensor) -> Tensor:
        return pool(self.bn1(self.block3(self.block2(self.block1(self.conv1(x))))).relu_())


class SwishWideResNet(Network):
    head_name = "logits"

    def __init__(self, classes: int, channels: int, depth: int, width: int) -> None:
        super().__init__()
        self.init_conv = conv3x3(channels, 16)
        self.layer = nn.Sequential(*_groups(_SwishBlock, "block", depth, width))
        self.batchnorm, self.logits = nn.BatchNorm2d(64 * width, momentum=0.01), nn.Linear(64 * width, classes)
        initialise_convolutions(self)
        nn.init.zeros_(self.logits.bias)

    def encode(self, x: Tensor) -> Tensor:
        return pool(F.silu(self.batchnorm(self.layer(self.init_conv(x)))))
