"""timm's models for small images in [0, 1]."""

from typing import Any, Literal

from ams_adapters.extras import needs_extra
from ams_addon.contract.errors import UserError, unknown
from ams_addon.contract.options import Count, checked
from ams_addon.networks.wrapped import TimmClassifier

with needs_extra("timm"):
    import timm

    from ams_adapters.timm.stems import build_timm

__all__ = ["create_model"]


@checked
def create_model(
    name: str,
    num_classes: Count = 10,
    image_size: Count = 32,
    pretrained: bool = False,
    *,
    stem: Literal["small", "stock", "sized"] = "small",
    **timm_options: Any,
) -> TimmClassifier:
    """A timm model that takes [0, 1] images of `image_size` pixels and returns logits.

    Up to 96 pixels, the stem downsamples less than it does for ImageNet. Pretrained stem weights are resampled, not
    discarded. `stem="stock"` leaves timm's network as it is, and "sized" only sets its `img_size`. Other keywords go to
    `timm.create_model`.

    Example:
        model = create_model("resnet18", num_classes=10, image_size=32)
    """
    check_name(name)
    net, resize = build_timm(name, num_classes, image_size, stem, pretrained=pretrained, **timm_options)
    return TimmClassifier(net, resize, timm_options.get("in_chans", 3))


def check_name(name: str) -> None:
    """Refuse a name that timm does not know, and suggest the nearest."""
    from_a_hub = ":" in name
    if not from_a_hub and not timm.is_model(name):
        raise unknown("timm model", name, timm.list_models())


def expand(pattern: str) -> list[str]:
    """The architectures that match a wildcard such as "convnext_*to"."""
    names = timm.list_models(pattern)
    if not names:
        raise UserError(f"No timm model matches {pattern!r}.")
    return names
