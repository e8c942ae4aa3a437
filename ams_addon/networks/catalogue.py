"""Our networks by name."""

import re
from collections.abc import Callable

from .base import Network
from .plain import MLP, VGG16, Small
from .resnet import PreActResNet18, ResNet18
from .sprinter import Sprinter
from .wide import SwishWideResNet, WideResNet

WIDE_NAME = re.compile(r"wrn-(?P<depth>\d{1,3})-(?P<width>[1-9]\d?)(?P<swish>-swish)?")
SPRINTER_NAME = re.compile(r"sprinter-(?P<width>[1-9]\d{0,3})")

# Each takes the number of classes, the number of channels and the image size.
BUILDERS: dict[str, Callable[[int, int, int], Network]] = {
    "small": Small,
    "sprinter": Sprinter,
    "mlp": MLP,
    "preactresnet18": lambda classes, channels, _: PreActResNet18(classes, channels),
    "preactresnet18-swish": lambda classes, channels, _: PreActResNet18(classes, channels, swish=True),
    "resnet18": lambda classes, channels, _: ResNet18(classes, channels),
    "vgg16": lambda classes, channels, _: VGG16(classes, channels),
}


def is_network(name: str) -> bool:
    """Whether `build_network` knows the name."""
    return name in BUILDERS or any(pattern.fullmatch(name) for pattern in (WIDE_NAME, SPRINTER_NAME))


def build_network(name: str, classes: int, channels: int, image_size: int) -> Network:
    """One of `BUILDERS`, `sprinter-WIDTH` or `wrn-DEPTH-WIDTH[-swish]`, with fresh weights and no normalisation."""
    sprinter = SPRINTER_NAME.fullmatch(name)
    if sprinter:
        return Sprinter(classes, channels, image_size, int(sprinter["width"]))
    wide = WIDE_NAME.fullmatch(name)
    if wide is None:
        return BUILDERS[name](classes, channels, image_size)
    kind = SwishWideResNet if wide["swish"] else WideResNet
    return kind(classes, channels, int(wide["depth"]), int(wide["width"]))
