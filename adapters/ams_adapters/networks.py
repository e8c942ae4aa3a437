"""A description from which a network, ours or timm's, can be built again."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from ams_addon.contract.errors import UserError, unknown
from ams_addon.contract.options import Count, Positive, check_fields
from ams_addon.isolation import forked_randomness
from ams_addon.networks.base import Network, Normalise
from ams_addon.networks.catalogue import BUILDERS, WIDE_NAME, build_network

__all__ = ["NETWORKS", "ModelSpec"]

Stem = Literal["small", "stock", "sized"]

NETWORKS = (*BUILDERS, "wrn-28-10", "wrn-34-10", "wrn-28-10-swish", "wrn-34-10-swish", "vit", "timm/resnet18")


@dataclass(frozen=True)
class ModelSpec:
    """All that is needed to build a network again.

    Args:
        name: one of `NETWORKS`, any `wrn-DEPTH-WIDTH[-swish]`, or `timm/NAME`.
        classes: the number of logits.
        image_size: the images' longer side.
        channels: 1 or 3.
        mean: with `std`, the normalisation inside the model: one number, or one for each channel. Without them timm's
            models use their own, and the others none.
        std: see `mean`.
        stem: for timm's models, "small" is `create_model`'s variant for small images, "stock" is timm's own network,
            and "sized" is timm's own with its `img_size` option set. By default a new network is "small", and a
            loaded one is what its file fits.

    Example:
        model = ModelSpec("wrn-34-10", classes=100).build()
    """

    name: str
    classes: Count = 10
    image_size: Count = 32
    channels: Count = 3
    mean: tuple[float, ...] | None = None
    std: tuple[Positive, ...] | None = None
    stem: Stem | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        self._check_name()
        if (self.mean is None) != (self.std is None):
            raise UserError("Give both a mean and a std, or neither.")
        for values in filter(None, (self.mean, self.std)):
            if len(values) not in (1, self.channels):
                raise UserError(
                    f"The normalisation has {len(values)} numbers, and the images {self.channels} channel(s)."
                )

    @classmethod
    def for_inputs(
        cls,
        name: str,
        classes: int,
        shape: tuple[int, ...],
        mean: tuple[float, ...] | None = None,
        std: tuple[float, ...] | None = None,
    ) -> "ModelSpec":
        """The spec for samples of this `shape`, such as (channels, height, width)."""
        return cls(name, max(classes, 2), max(shape[1:], default=1), shape[0], mean, std)

    @property
    def timm_name(self) -> str | None:
        """The architecture's name in timm, if it is from there."""
        if self.name == "vit":
            return "deit_tiny_patch16_224"
        return self.name.removeprefix("timm/") if self.name.startswith("timm/") else None

    def build(self, pretrained: bool = False) -> nn.Module:
        """The network, with fresh weights or timm's `pretrained` ones. It takes [0, 1] images and returns logits."""
        network: Network
        if self.timm_name is not None:
            from ams_adapters.timm import create_model  # timm is optional

            stem = self.stem or "small"
            network = create_model(
                self.timm_name, self.classes, self.image_size, pretrained, stem=stem, in_chans=self.channels
            )
        elif pretrained:
            raise UserError(f"Only timm's models come pretrained, and {self.name} is not one.")
        else:
            self._check_depth()
            network = build_network(self.name, self.classes, self.channels, self.image_size)
        if self.mean is not None and self.std is not None:
            network.normalise = Normalise(self.mean, self.std)
        return network

    def skeleton(self) -> nn.Module:
        """The network for its names and shapes alone. It takes no memory, and draws no random numbers."""
        with torch.device("meta"), forked_randomness():
            return self.build()

    def layer_types(self) -> set[str]:
        """The class names of its modules."""
        return {type(module).__name__ for module in self.skeleton().modules()}

    def _check_name(self) -> None:
        if self.timm_name is not None:
            from ams_adapters.timm import check_name

            check_name(self.timm_name)
        elif self.name not in BUILDERS and not WIDE_NAME.fullmatch(self.name):
            raise unknown("model", self.name, NETWORKS)

    def _check_depth(self) -> None:
        wide = WIDE_NAME.fullmatch(self.name)
        if wide and (int(wide["depth"]) < 10 or (int(wide["depth"]) - 4) % 6):
            raise UserError(f"A WideResNet's depth is 10, 16, 22, 28, 34 and so on, not {wide['depth']}.")
