"""Networks without skip connections: VGG16, an MLP, and a small one that two CPU cores can train."""

from torch import Tensor, nn

from .base import Network, conv3x3, global_pool


class VGG16(Network):
    """VGG16 with BatchNorm and a single linear layer."""

    def __init__(self, classes: int, channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential()
        for width, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
            for _ in range(depth):
                convolution = nn.Conv2d(channels, width, 3, padding=1)
                self.body.extend([convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True)])
                channels = width
            self.body.append(nn.MaxPool2d(2, ceil_mode=True))
        self.linear = nn.Linear(512, classes)

    def encode(self, x: Tensor) -> Tensor:
        """[batch, 512]."""
        return global_pool(self.body(x))


class Small(Network):
    """Five convolutions with BatchNorm, 0.3M parameters. Strides do the downsampling, which is cheapest on a CPU."""

    def __init__(self, classes: int, channels: int, image_size: int) -> None:
        super().__init__()
        self.body = nn.Sequential()
        first_stride = 2 if image_size > 16 else 1
        for width, stride in ((32, first_stride), (64, 2), (64, 1), (128, 2), (128, 1)):
            self.body.extend([conv3x3(channels, width, stride), nn.BatchNorm2d(width), nn.ReLU(inplace=True)])
            channels = width
        self.linear = nn.Linear(channels, classes)

    def encode(self, x: Tensor) -> Tensor:
        """[batch, 128]."""
        return global_pool(self.body(x))


class MLP(Network):
    """Two hidden layers, for feature vectors and for signals of `channels` × `length` values."""

    def __init__(self, classes: int, channels: int, length: int, width: int = 256) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Flatten())
        for inputs in (channels * length, width):
            self.body.extend(nn.Sequential(nn.Linear(inputs, width, bias=False), nn.BatchNorm1d(width), nn.ReLU()))
        self.linear = nn.Linear(width, classes)

    def encode(self, x: Tensor) -> Tensor:
        """The second hidden layer."""
        return self.body(x)
