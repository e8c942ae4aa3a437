"""A description from which a network can be built again."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from ams_adapters.networks.base import Network, Normalise
from ams_adapters.networks.plain import VGG16, Small
from ams_adapters.networks.resnet import PreActResNet18, ResNet18
from ams_adapters.networks.wide import SwishWideResNet, WideResNet
from ams_adapters.suggest import unknown

_WIDE = re.compile(r"wrn-(\d{1,3})-([1-9]\d?)(-swish)?")
_BUILDERS: dict[str, Callable[["ModelSpec"], Network]] = {
    "small": lambda spec: Small(spec.classes, spec.channels, spec.image_size),
    "preactresnet18": lambda spec: PreActResNet18(spec.classes, spec.channels),
    "preactresnet18-swish": lambda spec: PreActResNet18(spec.classes, spec.channels, swish=True),
    "resnet18": lambda spec: ResNet18(spec.classes, spec.channels),
    "vgg16": lambda spec: VGG16(spec.classes, spec.channels),
}
NETWORKS = (*_BUILDERS, "wrn-28-10", "wrn-34-10", "wrn-28-10-swish", "wrn-34-10-swish", "vit", "timm/resnet18")


@dataclass(frozen=True)
class ModelSpec:
    """`name` is one of `NETWORKS`, any `wrn-DEPTH-WIDTH[-swish]`, or `timm/NAME`.

    `mean` and `std` are applied inside the model. Without them timm's models use their own, and the others none.
    """

    name: str
    classes: int = 10
    image_size: int = 32
    channels: int = 3
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        if self.timm_name is not None:
            from ams_adapters.timm import check_name

            check_name(self.timm_name)
        elif self.name not in _BUILDERS and not _WIDE.fullmatch(self.name):
            raise unknown("model", self.name, NETWORKS)

    @property
    def timm_name(self) -> str | None:
        if self.name == "vit":
            return "deit_tiny_patch16_224"
        return self.name.removeprefix("timm/") if self.name.startswith("timm/") else None

    def build(self, pretrained: bool = False) -> nn.Module:
        network: nn.Module
        if self.timm_name is not None:
            from ams_adapters.timm import create_model

            network = create_model(self.timm_name, self.classes, self.image_size, pretrained, in_chans=self.channels)
        elif pretrained:
            raise ValueError(f"Only timm's models come pretrained, and {self.name} is not one.")
        elif wide := _WIDE.fullmatch(self.name):
            kind = SwishWideResNet if wide[3] else WideResNet
            network = kind(self.classes, self.channels, int(wide[1]), int(wide[2]))
        else:
            network = _BUILDERS[self.name](self)
        if self.mean is not None and self.std is not None:
            network.normalise = Normalise(self.mean, self.std)
        return network
