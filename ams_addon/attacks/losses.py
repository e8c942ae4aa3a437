"""What attacks maximise. Each takes logits [batch, classes] and labels [batch], and returns [batch]."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

AttackLoss = Callable[[Tensor, Tensor], Tensor]

_CUSTOMARY_CONFIDENCE = 50.0


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The cross-entropy of each sample."""
    return F.cross_entropy(logits, labels, reduction="none")


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The best wrong logit minus the true one: positive where the sample is misclassified."""
    return wrong_logits(logits, labels).amax(1) - logit_of(logits, labels)


def carlini_wagner(logits: Tensor, labels: Tensor) -> Tensor:
    """The margin, flat once it passes the customary confidence of 50."""
    return margin(logits, labels).clamp(max=_CUSTOMARY_CONFIDENCE)


def logit_of(logits: Tensor, classes: Tensor) -> Tensor:
    """Each sample's logit for its own entry of `classes`."""
    return logits.gather(1, classes[:, None])[:, 0]


def wrong_logits(logits: Tensor, labels: Tensor) -> Tensor:
    """The logits, [batch, classes], with -inf in place of the true one."""
    return logits.scatter(1, labels[:, None], -torch.inf)
