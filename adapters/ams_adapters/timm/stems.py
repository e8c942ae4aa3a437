"""Builds a timm network with a stem that suits the image size.

This file imports only timm and torch, because `ams export` copies it as it is.
"""

from dataclasses import dataclass, field
from typing import Any

import timm
from timm.models import get_pretrained_cfg, is_model_in_modules
from torch import nn
from torch.nn import functional as F

_LARGEST_SMALL_IMAGE = 96


@dataclass
class _Plan:
    options: dict[str, Any] = field(default_factory=dict)  # for timm.create_model
    stride_removed: int = 1  # the factor by which the stem downsamples less
    resize: int | None = None  # the size to which inputs are brought


def build_timm(
    name: str, classes: int, image_size: int, stem: str, *, pretrained: bool = False, **options: Any
) -> tuple[nn.Module, int | None]:
    """The network for the `stem` "small", "stock" or "sized", and the size to which its inputs must be resized."""
    plan = _small_plan(name, image_size) if stem == "small" else _stock_plan(name, image_size, stem)
    net: Any = timm.create_model(name, pretrained=pretrained, num_classes=classes, **(plan.options | options))
    _remove_stride(net, plan.stride_removed, pretrained=pretrained)
    if stem == "small" and image_size <= _LARGEST_SMALL_IMAGE and is_model_in_modules(name, ["vgg"]):
        side = max(image_size // 32, 1)  # its first dense layer expects a 7×7 map
        net.pre_logits.input_kernel_size = side
        _shrink_kernel(net.pre_logits.fc1, side, pretrained=pretrained)
    return net, plan.resize


def _stock_plan(name: str, image_size: int, stem: str) -> _Plan:
    fixed_size = _fixed_input_size(name)
    if fixed_size is not None and stem == "sized":
        return _Plan({"img_size": image_size})
    return _Plan(resize=fixed_size)


def _small_plan(name: str, image_size: int) -> _Plan:
    is_small = image_size <= _LARGEST_SMALL_IMAGE
    stride_removed = 1
    if is_small:
        stride_removed = 4 if image_size <= 48 else 2
    if is_model_in_modules(name, ["vision_transformer", "deit"]):
        patches = {"patch_size": max(image_size // 8, 1)} if is_small else {}
        return _Plan({"img_size": image_size} | patches)
    if is_model_in_modules(name, ["swin_transformer"]):
        patches = {"patch_size": max(image_size // 16, 1), "window_size": 4} if is_small else {}
        return _Plan({"img_size": image_size} | patches)
    if is_model_in_modules(name, ["levit"]):  # its attention biases are tied to the 14×14 token grid of 224 pixels
        return _Plan(stride_removed=stride_removed, resize=224 // stride_removed)
    fixed_size = _fixed_input_size(name)
    return _Plan(stride_removed=stride_removed) if fixed_size is None else _Plan(resize=fixed_size)


def _fixed_input_size(name: str) -> int | None:
    config = get_pretrained_cfg(name)
    return config.input_size[-1] if config is not None and config.fixed_input_size else None


def _remove_stride(net: Any, factor: int, *, pretrained: bool) -> None:
    """Take up to `factor` out of the stem's total stride, earliest layer first."""
    for name in ("stem", "conv_stem", "conv1", "maxpool"):
        for path, layer in list(getattr(net, name, nn.Identity()).named_modules(prefix=name)):
            if factor == 1 or not isinstance(layer, nn.Conv2d | nn.MaxPool2d):
                continue
            stride = layer.stride if isinstance(layer.stride, int) else layer.stride[0]
            if stride == 1:
                continue
            removed = min(stride, factor)
            factor //= removed
            if isinstance(layer, nn.MaxPool2d):
                net.set_submodule(path, nn.Identity())
                continue
            if layer.kernel_size[0] == stride:
                _shrink_kernel(layer, stride // removed, pretrained=pretrained)
            elif layer.kernel_size[0] > 3:
                _shrink_kernel(layer, 3, pretrained=pretrained)
                layer.padding = (1, 1) if any(layer.padding) else (0, 0)
            layer.stride = (stride // removed,) * 2


def _shrink_kernel(conv: nn.Conv2d, side: int, *, pretrained: bool) -> None:
    """A pretrained kernel keeps its response to an enlarged image; a random one keeps its gain."""
    ratio = conv.kernel_size[0] / side
    weight = conv.weight.detach()
    shrunk = F.adaptive_avg_pool2d(weight, side) * ratio**2 if pretrained else weight[:, :, :side, :side] * ratio
    conv.weight = nn.Parameter(shrunk.contiguous())
    conv.kernel_size = (side, side)
