"""Finds the logits in what a model returns, and checks that they are logits."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ams_addon.contract.errors import UserError

Classifier = Callable[[Tensor], Tensor]
Selector = int | str | Callable[[Any], Tensor] | None

SELECT_CURE = "Say where the logits are: select=0, select='key' or select=a_function."
WRAP_CURE = "Wrap it in a module whose forward returns the logits alone."


def select_logits(output: Any, select: Selector = None, *, cure: str = SELECT_CURE) -> Tensor:
    """The logits in a model's output. A plain tensor passes through, whatever `select` is.

    `cure` is the advice for when they cannot be found: not every caller has a `select` option.
    """
    if isinstance(output, Tensor):
        return output
    logits: Any
    if callable(select):
        logits = select(output)
    elif select is not None:
        try:
            logits = output[select]
        except (LookupError, TypeError):
            raise UserError(f"The model returns a {type(output).__name__} that has no item {select!r}.") from None
    elif isinstance(output, Mapping):
        logits = output.get("logits")
    else:
        logits = getattr(output, "logits", None)
    if not isinstance(logits, Tensor):
        raise UserError(f"The model returns a {type(output).__name__}, not a tensor. {cure}")
    return logits


def at_least_float32(tensor: Tensor) -> Tensor:
    """Half precision as float32. Float64 stays as it is."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def with_two_classes(logits: Tensor) -> Tensor:
    """Reads a single logit z, shaped [batch] or [..., 1], as the two logits (0, z). Other logits pass through."""
    if logits.ndim == 1:
        logits = logits[:, None]
    return F.pad(logits, (1, 0)) if logits.shape[-1] == 1 else logits


def check_not_probabilities(*scores: Tensor, cure: str = "Remove its softmax.") -> None:
    """Refuse `scores`, each [..., classes], if all their rows are non-negative and sum to 1."""
    if all(_rows_sum_to_one(each) for each in scores):
        raise UserError(f"The model returns probabilities, not logits. {cure}")


def predict_in_chunks(classifier: Classifier, x: Tensor, batch_size: int, device: torch.device | None = None) -> Tensor:
    """`classifier(x)` without gradient, `batch_size` samples at a time. Each chunk moves to `device` first."""
    with torch.no_grad():
        return torch.cat([classifier(chunk.to(device or x.device)) for chunk in x.split(batch_size)])


def same_output(first: Tensor, second: Tensor) -> bool:
    """Whether two outputs agree up to float32 rounding."""
    return first.shape == second.shape and torch.allclose(first, second, rtol=1e-4, atol=1e-5, equal_nan=True)


@torch.no_grad()
def mixes_samples(classifier: Classifier, x: Tensor) -> bool:
    """Whether its answer for the first sample of `x` depends on the rest of the batch."""
    sample = x[0]
    beside_another = classifier(torch.stack([sample, sample / 2 + 0.1]))[0]
    return not same_output(beside_another, classifier(torch.stack([sample, sample]))[0])


def _rows_sum_to_one(scores: Tensor) -> bool:
    if scores.numel() == 0 or scores.ndim < 2 or scores.shape[-1] < 2:
        return False
    tolerance = max(1e-4, 2 * torch.finfo(scores.dtype).eps)
    sums = scores.float().sum(-1)
    return bool((scores >= 0).all() & ((sums - 1).abs() < tolerance).all())
