"""Reads labels in every common spelling: indices, a column, one-hot rows or soft rows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ams_addon.contract.errors import UserError

MAX_CLASSES = 100_000
_ROW_SUM_TOLERANCE = 0.02  # soft labels may have been stored in half precision


def class_indices(labels: Any, classes: int = MAX_CLASSES, name: str = "The labels") -> Tensor:
    """Hard labels as int64 indices, [samples], each checked to be below `classes`. `name` opens the messages."""
    if not isinstance(labels, Tensor):
        array = np.asarray(labels)
        if array.dtype.kind not in "buif":
            raise UserError(f"{name} must hold class numbers, not values of type {array.dtype}.")
        labels = torch.from_numpy(array.astype(np.float64))
    if labels.ndim not in (1, 2):
        raise UserError(f"{name} must hold one class number per sample, not the shape {tuple(labels.shape)}.")
    if labels.ndim == 2 and labels.shape[1] > 1:
        one_hot = ((labels == 0) | (labels == 1)).all() & (labels.sum(1) == 1).all()
        if not one_hot:
            raise UserError(f"{name}: {labels.shape[1]} columns that are not one-hot. Soft labels do not work here.")
        labels = labels.float().argmax(1)
    values = labels.reshape(-1).float()
    _refuse_strays(values[~_are_classes(values, classes)], classes, name)
    return values.long()


def label_distribution(labels: Tensor, batch: int, classes: int, *, ignore_index: int, check: bool) -> Tensor:
    """Hard or soft labels as weights, [batch, classes]. The row of an ignored sample is all zero.

    Only `check` reads the labels' values, which makes the host wait for the device.
    """
    if labels.shape == (batch, classes):
        if check and are_strays(labels, classes, ignore_index).any():
            raise UserError("Labels shaped [batch, classes] must be one-hot or soft: non-negative rows that sum to 1.")
        return labels.float()
    if labels.shape not in ((batch,), (batch, 1)):
        raise UserError(f"Labels shaped {tuple(labels.shape)} do not fit {batch} samples of {classes} classes.")
    if check:
        strays = labels.reshape(batch)[are_strays(labels, classes, ignore_index)]
        _refuse_strays(strays, classes, "The labels", cure=" To skip such samples, set ignore_index.")
    indices = labels.reshape(batch, 1).float()
    return ((indices == torch.arange(classes, device=labels.device)) & (indices != ignore_index)).float()


def are_strays(labels: Tensor, classes: int, ignore_index: int) -> Tensor:
    """Which samples, [batch], have a label that `label_distribution` refuses. It reads no value."""
    values = labels.float()
    if values.shape[1:] == (classes,):
        return (values < 0).any(1) | ((values.sum(1) - 1).abs() > _ROW_SUM_TOLERANCE)
    values = values.reshape(-1)
    return (values != ignore_index) & ~_are_classes(values, classes)


def _are_classes(values: Tensor, classes: int) -> Tensor:
    return (values >= 0) & (values < classes) & (values == values.round())


def _refuse_strays(strays: Tensor, classes: int, name: str, cure: str = "") -> None:
    if strays.numel():
        raise UserError(f"{name}: {strays[0].item():g} is not a class from 0 to {classes - 1:,}.{cure}")
