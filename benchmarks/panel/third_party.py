"""Other people's robust models, as modules that take images in [0, 1].

wong2020_mnist_fgsm.pth   the MNIST model of locuslab/fast_adversarial (Wong et al., 2020)
convex_mnist.pth          the MNIST model of locuslab/convex_adversarial (Wong and Kolter, 2018)
abcrown_resnet2b.pth      resnet2b of Verified-Intelligence/alpha-beta-CROWN
"""

from pathlib import Path

import torch
from torch import Tensor, nn

from ams_addon.networks.base import Normalise


class Block(nn.Module):
    """A residual block of 16 channels, without BatchNorm."""

    def __init__(self, inputs: int, stride: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(inputs, 16, 3, stride, padding=1)
        self.second = nn.Conv2d(16, 16, 3, padding=1)
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(inputs, 16, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        """[batch, 16, height, width]."""
        return torch.relu(self.second(torch.relu(self.first(x))) + self.shortcut(x))


def mnist_network() -> nn.Module:
    """Both MNIST models have this shape."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((1, 16), (16, 32)):
        layers += [nn.Conv2d(inputs, outputs, 4, stride=2, padding=1), nn.ReLU()]
    return _with_classifier(layers, features=32 * 7 * 7)


def cifar_network() -> nn.Module:
    """ResNet-2B."""
    normalise = Normalise((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616))
    stem = nn.Conv2d(3, 8, 3, stride=2, padding=1)
    return _with_classifier([normalise, stem, nn.ReLU(), Block(8, stride=2), Block(16, stride=1)], features=16 * 8 * 8)


CHECKPOINTS = {
    "wong": ("wong2020_mnist_fgsm.pth", mnist_network),
    "convex": ("convex_mnist.pth", mnist_network),
    "resnet2b": ("abcrown_resnet2b.pth", cifar_network),
}


def load_checkpoint(name: str, folder: Path) -> nn.Module:
    """The model in eval mode. Its publisher's tensors have other names, but the same order."""
    file, build = CHECKPOINTS[name]
    model = build()
    stored = torch.load(folder / file, map_location="cpu", weights_only=True)
    tensors = stored.get("state_dict", stored).values()
    model.load_state_dict(dict(zip(model.state_dict(), tensors, strict=True)))
    return model.eval()


def _with_classifier(layers: list[nn.Module], features: int) -> nn.Module:
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, 100), nn.ReLU(), nn.Linear(100, 10))
