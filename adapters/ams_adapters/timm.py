"""timm's models for small images in [0, 1]."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from ams_adapters.extras import needs_extra
from ams_adapters.networks.base import Network, Normalise
from ams_adapters.suggest import unknown

with needs_extra("timm"):
    import timm
    from timm.models import get_pretrained_cfg, is_model_in_modules

_LARGEST_SMALL_IMAGE = 96
_PATCH_TRANSFORMERS = ["vision_transformer", "deit"]


class TimmClassifier(Network):
    """Normalises, resizes if the architecture insists on a size, and calls timm's model, which is `net`."""

    def __init__(self, net: Any, resize: int | None, channels: int) -> None:
        super().__init__()
        self.net, self.resize = net, resize
        mean, std = (list(net.pretrained_cfg[name]) for name in ("mean", "std"))
        if channels != len(mean):
            mean, std = [sum(mean) / len(mean)], [sum(std) / len(std)]
        self.normalise = Normalise(mean, std)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(self._resized(self.normalise(x)))

    def encode(self, x: Tensor) -> Tensor:
        return self.net.forward_head(self.net.forward_features(self._resized(x)), pre_logits=True)

    def classifier(self) -> nn.Module:
        head = self.net.get_classifier()
        if not isinstance(head, nn.Module):
            raise ValueError("A distilled model has two heads, so it has no single last layer to train or replace.")
        return head

    def _resized(self, x: Tensor) -> Tensor:
        return x if self.resize is None else F.interpolate(x, size=self.resize, mode="bilinear")


def check_name(name: str) -> None:
    if ":" not in name and not timm.is_model(name):
        raise unknown("timm model", name, timm.list_models())


def expand(pattern: str) -> list[str]:
    """The architectures that match a wildcard such as "convnext_*to"."""
    if not (names := timm.list_models(pattern)):
        raise ValueError(f"No timm model matches {pattern!r}.")
    return names


def create_model(
    name: str, num_classes: int = 10, image_size: int = 32, pretrained: bool = False, **timm_options: Any
) -> TimmClassifier:
    """A timm model that takes [0, 1] images of `image_size` pixels and returns logits.

    Up to 96 pixels, the stem downsamples less than it does for ImageNet. Pretrained stem weights are resampled, not
    discarded. Other keywords go to `timm.create_model`.
    """
    check_name(name)
    small = image_size <= _LARGEST_SMALL_IMAGE
    spared_stride = (4 if image_size <= 48 else 2) if small else 1
    options: dict[str, Any] = {}
    resize = None
    if is_model_in_modules(name, _PATCH_TRANSFORMERS):
        options, spared_stride = (
            {"img_size": image_size} | ({"patch_size": max(image_size // 8, 1)} if small else {}),
            1,
        )
    elif is_model_in_modules(name, ["swin_transformer"]):
        tiling = {"patch_size": max(image_size // 16, 1), "window_size": 4} if small else {}
        options, spared_stride = {"img_size": image_size} | tiling, 1
    elif is_model_in_modules(name, ["levit"]):
        # Its attention biases are tied to the 14×14 token grid of 224 pixels.
        resize = 224 // spared_stride
    elif (config := get_pretrained_cfg(name)) is not None and config.fixed_input_size:
        resize, spared_stride = config.input_size[-1], 1

    net = timm.create_model(name, pretrained=pretrained, num_classes=num_classes, **(options | timm_options))
    _spare_stride(net, spared_stride, pretrained)
    if small and is_model_in_modules(name, ["vgg"]):  # its first dense layer expects a 7×7 map
        net.pre_logits.input_kernel_size = side = max(image_size // 32, 1)
        _resample(net.pre_logits.fc1, side, pretrained)
    return TimmClassifier(net, resize, timm_options.get("in_chans", 3))


def _spare_stride(net: Any, factor: int, pretrained: bool) -> None:
    """Take up to `factor` out of the stem's total stride, earliest layer first."""
    for name in ("stem", "conv_stem", "conv1", "maxpool"):
        for path, layer in list(getattr(net, name, nn.Identity()).named_modules(prefix=name)):
            if factor == 1 or not isinstance(layer, nn.Conv2d | nn.MaxPool2d):
                continue
            stride = layer.stride if isinstance(layer.stride, int) else layer.stride[0]
            if stride == 1:
                continue
            spared = min(stride, factor)
            factor //= spared
            if isinstance(layer, nn.MaxPool2d):
                net.set_submodule(path, nn.Identity())
                continue
            if layer.kernel_size[0] == stride:
                _resample(layer, stride // spared, pretrained)
            elif layer.kernel_size[0] > 3:
                _resample(layer, 3, pretrained)
                layer.padding = (1, 1) if any(layer.padding) else (0, 0)
            layer.stride = (stride // spared,) * 2


def _resample(conv: nn.Conv2d, side: int, pretrained: bool) -> None:
    """Shrink a kernel. A pretrained one keeps its response to an enlarged image; a random one keeps its gain."""
    ratio, weight = conv.kernel_size[0] / side, conv.weight.detach()
    shrunk = F.adaptive_avg_pool2d(weight, side) * ratio**2 if pretrained else weight[:, :, :side, :side] * ratio
    conv.weight, conv.kernel_size = nn.Parameter(shrunk.contiguous()), (side, side)
