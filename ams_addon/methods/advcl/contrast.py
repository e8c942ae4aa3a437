"""The multi-view contrastive loss, and the high-frequency view."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ams_addon.contract.errors import UserError
from ams_addon.contract.options import NonNegative, Positive, check_option
from ams_addon.runtime import ranks

# The reference divides by this unchanged default. It sets the effective learning rate, so it stays.
_BASE_TEMPERATURE = 0.07


def contrastive_loss(views: Sequence[Tensor], temperature: Positive = 0.5) -> Tensor:
    """A scalar that pulls the views of an image together, against every other vector on every rank.

    Args:
        views: two or more [batch, features] projections of the same images; they are normalised here.
        temperature: divides the cosine similarities.
    """
    check_option("temperature", temperature, Positive)
    if len(views) < 2:
        raise UserError(f"The contrastive loss needs at least two views, not {len(views)}.")
    vectors = F.normalize(ranks.concatenate_with_gradient(torch.stack(list(views), dim=1)), dim=2)
    others = len(views) - 1
    flat = vectors.flatten(0, 1)
    similarities = (flat @ flat.T / temperature).fill_diagonal_(-torch.inf)
    positives = (vectors * (vectors.sum(1, keepdim=True) - vectors)).sum() / (temperature * others)
    return temperature / _BASE_TEMPERATURE * (similarities.logsumexp(1).sum() - positives) / len(flat)


def high_frequencies(x: Tensor, radius: NonNegative = 8) -> Tensor:
    """`x` without its Fourier components of frequency below `radius`. The result is neither clipped nor rescaled."""
    check_option("radius", radius, NonNegative)
    height, width = x.shape[-2:]
    rows = torch.arange(height, device=x.device)
    squared = torch.minimum(rows, height - rows)[:, None] ** 2 + torch.arange(width // 2 + 1, device=x.device) ** 2
    return torch.fft.irfft2(torch.fft.rfft2(x) * (squared >= radius**2), s=(height, width))
