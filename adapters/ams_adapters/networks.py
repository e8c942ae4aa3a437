"""A description from which a network can be built again: ours, timm's, Hugging Face's or the user's own."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ams_adapters.user_code import UserCode, is_user_code
from ams_addon.contract.errors import UserError, first_line, unknown
from ams_addon.contract.options import Count, Positive, check_fields
from ams_addon.isolation import forked_randomness
from ams_addon.networks.base import Normalise
from ams_addon.networks.catalogue import BUILDERS, WIDE_NAME, build_network, is_network
from ams_addon.networks.wrapped import Wrapped

__all__ = ["NETWORKS", "ModelSpec"]

Stem = Literal["small", "stock", "sized"]
Origin = Literal["ours", "timm", "huggingface", "user"]

NETWORKS = (*BUILDERS, "wrn-28-10", "wrn-34-10", "wrn-28-10-swish", "wrn-34-10-swish", "vit", "timm/resnet18")


@dataclass(frozen=True)
class ModelSpec:
    """All that is needed to build a network again.

    Args:
        name: one of `NETWORKS`, any `wrn-DEPTH-WIDTH[-swish]`, `sprinter-WIDTH`, `timm/NAME`, `hf/NAME`, or your own
            function of the number of classes, as `mine.py:build` or `pkg.module:build`.
        classes: the number of logits.
        image_size: the images' longer side; a signal's length; 1 for feature vectors.
        channels: 1 or 3; a signal's channels; a vector's features.
        mean: with `std`, the normalisation inside the model: one number, or one for each channel. Without them timm's
            models use their own, and the others none.
        std: see `mean`.
        stem: for timm's models, "small" is `create_model`'s variant for small images, "stock" is timm's own network,
            and "sized" is timm's own with its `img_size` option set. By default a new network is "small", and a
            loaded one is what its file fits.
        code: your own function as it was when the weights were saved. Leave it out to name the one of today.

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
    code: UserCode | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        self._check_name()
        if (self.mean is None) != (self.std is None):
            raise UserError("Give both a mean and a std, or neither.")
        for values in (self.mean, self.std):
            if values is not None and len(values) not in (1, self.channels):
                raise UserError(
                    f"The normalisation has {len(values)} numbers, and the inputs {self.channels} channel(s)."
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
        """The spec for samples of this `shape`, such as (channels, height, width). The caller vouches for `name`."""
        spec = cls(name, max(classes, 2), max(shape[1:], default=1), shape[0], mean, std).with_code()
        if spec.origin != "user" and (name == "mlp") == (len(shape) == 3):
            kind = "feature vectors and signals" if name == "mlp" else "images"
            raise UserError(f"{name} is for {kind}, and these inputs are shaped {shape}. Choose another model.")
        return spec

    @property
    def origin(self) -> Origin:
        """Whose architecture it is."""
        if self.timm_name is not None:
            return "timm"
        if self.name.startswith("hf/"):
            return "huggingface"
        return "user" if is_user_code(self.name) else "ours"

    @property
    def timm_name(self) -> str | None:
        """The architecture's name in timm, if it is from there."""
        if self.name == "vit":
            return "deit_tiny_patch16_224"
        return self.name.removeprefix("timm/") if self.name.startswith("timm/") else None

    @property
    def is_wrapped(self) -> bool:
        """Whether the architecture is the `net` of a wrapper. The user's own is wrapped only to be normalised."""
        normalises = any(self.mean or ()) or set(self.std or [1]) != {1}
        return normalises if self.origin == "user" else self.origin != "ours"

    def with_code(self) -> "ModelSpec":
        """With the user's function as it is now, unless it has an earlier state of it. To name it is to trust it."""
        needs_code = self.origin == "user" and self.code is None
        return replace(self, code=UserCode.read(self.name).trust()) if needs_code else self

    def with_pretrained_normalisation(self) -> "ModelSpec":
        """With what a Hugging Face model's pretrained weights expect. timm's models know theirs."""
        if self.origin != "huggingface":
            return self
        mean, std = self._ask_huggingface("pretrained_normalisation")
        if len(mean) != self.channels:
            return replace(self, mean=(fmean(mean),), std=(fmean(std),))
        return replace(self, mean=mean, std=std)

    def build(self, pretrained: bool = False) -> nn.Module:
        """The network, with fresh or `pretrained` weights. It takes [0, 1] images and returns logits."""
        if pretrained and self.origin in ("ours", "user"):
            raise UserError(f"Only timm's and Hugging Face's models come pretrained, and {self.name} is neither.")
        code = self.with_code().code
        network: Any
        if self.origin == "user" and code is not None:
            if not self.is_wrapped:
                return code.build(self.classes)
            network = Wrapped(code.build(self.classes))
        elif self.origin == "huggingface":
            network = Wrapped(
                *self._ask_huggingface("build_huggingface", self.classes, self.image_size, pretrained=pretrained)
            )
        elif self.timm_name is not None:
            from ams_adapters.timm import create_model  # timm is optional

            options: dict[str, Any] = {"stem": self.stem or "small", "in_chans": self.channels}
            network = create_model(self.timm_name, self.classes, self.image_size, pretrained, **options)
        else:
            self._check_depth()
            network = build_network(self.name, self.classes, self.channels, self.image_size)
        spec = self.with_pretrained_normalisation() if pretrained and self.mean is None else self
        if spec.mean is not None and spec.std is not None:
            network.normalise = Normalise(spec.mean, spec.std)
        return network

    def skeleton(self) -> nn.Module:
        """The network for its names and shapes alone. It draws no random numbers, and where it can, takes no memory."""
        with torch.device("meta" if self.origin in ("ours", "timm") else "cpu"), forked_randomness():
            return self.build()

    def layer_types(self) -> set[str]:
        """The class names of its modules."""
        return {type(module).__name__ for module in self.skeleton().modules()}

    def in_current_names(self, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """The architecture's own `state` under the names that its library gives them today."""
        if self.origin != "huggingface":
            return state
        with forked_randomness():
            return self._ask_huggingface("in_current_names", self.classes, state)

    def _ask_huggingface(self, function: str, *arguments: Any, **options: Any) -> Any:
        try:
            from ams_adapters import huggingface
        except ModuleNotFoundError as error:
            raise UserError(f"{self.name} needs {error.name}: pip install transformers") from None
        try:
            return getattr(huggingface, function)(self.name.removeprefix("hf/"), *arguments, **options)
        except (OSError, ValueError) as error:
            raise UserError(
                f"{self.name} is no image classifier that transformers can get. {first_line(error)}"
            ) from error

    def _check_name(self) -> None:
        if self.timm_name is not None:
            from ams_adapters.timm import check_name

            check_name(self.timm_name)
        elif self.origin == "ours" and self.name.endswith(".py"):
            raise UserError(f"Name the function that builds the model too, as in {self.name}:build")
        elif self.origin == "ours" and not is_network(self.name):
            raise unknown("model", self.name, NETWORKS)

    def _check_depth(self) -> None:
        wide = WIDE_NAME.fullmatch(self.name)
        if wide and (int(wide["depth"]) < 10 or (int(wide["depth"]) - 4) % 6):
            raise UserError(f"A WideResNet's depth is 10, 16, 22, 28, 34 and so on, not {wide['depth']}.")
