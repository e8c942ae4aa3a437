"""Turns what models return, and what data sets call labels, into logits and class weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

Selector = int | str | Callable[[Any], Tensor] | None


def select_logits(output: Any, select: Selector = None) -> Tensor:
    """The logits in a model's output. A plain tensor passes through, whatever `select` is."""
    if isinstance(output, Tensor):
        return output
    if select is not None:
        logits = select(output) if callable(select) else output[select]
    else:
        logits = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if not isinstance(logits, Tensor):
        raise TypeError(
            f"The model returns a {type(output).__name__}, not a tensor. Say where the logits are: "
            "select=0, select='key' or select=a_function."
        )
    return logits


def looks_like_probabilities(scores: Tensor) -> bool:
    if scores.numel() == 0 or scores.shape[-1] < 2:
        return False
    tolerance = max(1e-4, 2 * torch.finfo(scores.dtype).eps)
    return bool((scores >= 0).all() & ((scores.float().sum(-1) - 1).abs() < tolerance).all())


def label_distribution(labels: Tensor, batch: int, classes: int, ignore_index: int, check: bool) -> Tensor:
    """Labels as [batch, classes] weights. The row of an ignored sample is all zero."""
    if labels.shape == (batch, classes):
        if check and ((labels < 0).any() | ((labels.float().sum(1) - 1).abs() > 0.02).any()):
            raise ValueError("Labels shaped [batch, classes] must be one-hot or soft: non-negative rows that sum to 1.")
        return labels.float()
    if labels.shape not in ((batch,), (batch, 1)):
        raise ValueError(f"Labels shaped {tuple(labels.shape)} do not fit {batch} samples of {classes} classes.")
    indices = labels.reshape(batch, 1).float()
    one_hot = (indices == torch.arange(classes, device=labels.device)) & (indices != ignore_index)
    if check and (stray := indices[~one_hot.any(1, keepdim=True) & (indices != ignore_index)]).numel():
        raise ValueError(
            f"Label {stray[0].item():g} is not a class from 0 to {classes - 1}. To skip such samples, set ignore_index."
        )
    return one_hot.float()
