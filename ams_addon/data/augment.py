"""Augmentations of whole batches, on their device, without host synchronisation. Images are floats in [0, 1]."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

Augmentation = Callable[[Tensor], Tensor]


def _uniform(x: Tensor, low: float, high: float) -> Tensor:
    """One number per image, shaped to broadcast over it."""
    return torch.empty(len(x), 1, 1, 1, device=x.device).uniform_(low, high)


def _sometimes(probability: float, changed: Tensor, x: Tensor) -> Tensor:
    return torch.where(_uniform(x, 0, 1) < probability, changed, x)


def crop_and_flip(x: Tensor, padding: int = 4) -> Tensor:
    """Pad with zeros, crop at random and mirror half the images, in one gather."""
    count, _, height, width = x.shape
    offsets = torch.randint(2 * padding + 1, (2, count, 1), device=x.device)
    rows = offsets[0] + torch.arange(height, device=x.device)
    columns = offsets[1] + torch.arange(width, device=x.device)
    columns = torch.where(torch.rand(count, 1, device=x.device) < 0.5, columns.flip(1), columns)
    padded = F.pad(x, (padding,) * 4).permute(0, 2, 3, 1)
    images = torch.arange(count, device=x.device)[:, None, None]
    return padded[images, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)


def shift_and_flip(x: Tensor) -> Tensor:
    """`crop_and_flip` by one pixel at most. Stronger augmentation holds a short run back."""
    return crop_and_flip(x, padding=1)


def resized_crop_and_flip(x: Tensor, smallest_area: float = 0.2) -> Tensor:
    """Stretch a random region to full size. As in torchvision, the first of ten proposals that fits is used."""
    area = torch.empty(len(x), 10, device=x.device).uniform_(smallest_area, 1)
    aspect = torch.empty_like(area).uniform_(math.log(3 / 4), math.log(4 / 3)).exp()
    sides = torch.stack([area * aspect, area / aspect], dim=2).sqrt()
    first_fit = (sides <= 1).all(2).int().argmax(1)
    sides = sides[torch.arange(len(x), device=x.device), first_fit].clamp(max=1)
    centre = (1 - sides) * (2 * torch.rand_like(sides) - 1)
    mirror = torch.where(torch.rand(len(x), device=x.device) < 0.5, -1.0, 1.0)
    scale = torch.diag_embed(torch.stack([sides[:, 0] * mirror, sides[:, 1]], dim=1))
    grid = F.affine_grid(torch.cat([scale, centre[:, :, None]], dim=2), list(x.shape), align_corners=False)
    return F.grid_sample(x, grid, padding_mode="border", align_corners=False).clamp(0, 1)


def luminance(x: Tensor) -> Tensor:
    """Each image in grey, [batch, 1, height, width]."""
    if x.shape[1] != 3:
        return x.mean(1, keepdim=True)
    red, green, blue = x.split(1, dim=1)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def with_channels(x: Tensor, channels: int) -> Tensor:
    """Images, bytes or floats, in grey (1) or RGB (3)."""
    if x.shape[1] == channels:
        return x
    if channels == 1:
        return luminance(x.float()).round().byte() if x.dtype == torch.uint8 else luminance(x).clamp(0, 1)
    return x.expand(-1, channels, -1, -1).contiguous()


def shift_hue(x: Tensor, turns: Tensor) -> Tensor:
    """Rotate the hue of HSV, keeping saturation and value."""
    if x.shape[1] != 3:
        return x
    red, green, blue = x.split(1, dim=1)
    value = torch.maximum(torch.maximum(red, green), blue)
    chroma = value - torch.minimum(torch.minimum(red, green), blue)
    spread = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sextant = torch.where(value == red, green - blue, spread) / chroma.clamp(min=1e-12) + 6 * turns
    phase = (torch.arange(5, 0, -2, device=x.device).view(1, 3, 1, 1) + sextant) % 6
    return value - chroma * torch.minimum(phase, 4 - phase).clamp(0, 1)


def jitter_colour(x: Tensor, strength: float = 0.4, hue: float = 0.1) -> Tensor:
    """Random brightness, contrast, saturation and hue per image, always in that order."""

    def blend(image: Tensor, other: Tensor | float) -> Tensor:
        return (other + _uniform(x, 1 - strength, 1 + strength) * (image - other)).clamp(0, 1)

    x = blend(x, 0.0)
    x = blend(x, luminance(x).mean((1, 2, 3), keepdim=True))
    x = blend(x, luminance(x))
    return shift_hue(x, _uniform(x, -hue, hue))


def erase(x: Tensor, side: float = 0.5) -> Tensor:
    """Grey out a square at a random place."""
    height, width = x.shape[2:]
    rows = (torch.arange(height, device=x.device)[:, None] + 0.5) / height - _uniform(x, 0, 1)
    columns = (torch.arange(width, device=x.device) + 0.5) / width - _uniform(x, 0, 1)
    return x.masked_fill((rows.abs() < side / 2) & (columns.abs() < side / 2), 0.5)


def contrastive_view(x: Tensor) -> Tensor:
    """SimCLR's augmentation for small images."""
    x = resized_crop_and_flip(x)
    x = _sometimes(0.8, jitter_colour(x), x)
    return _sometimes(0.2, luminance(x), x)


def strong(x: Tensor) -> Tensor:
    """Crop and flip, then colour jitter and erasing, each for half the images."""
    x = crop_and_flip(x)
    x = _sometimes(0.5, jitter_colour(x), x)
    return _sometimes(0.5, erase(x), x)


AUGMENTATIONS: dict[str, Augmentation | None] = {
    "none": None,
    "crop-flip": crop_and_flip,
    "shift-flip": shift_and_flip,
    "resized-crop": resized_crop_and_flip,
    "strong": strong,
}
