"""Signs that a model hides its gradients, so that gradient attacks overrate it."""

from collections.abc import Callable

import torch
from torch import Tensor

from ams_adapters.robustbench import autoattack
from ams_adapters.robustbench.result import Evaluation
from ams_adapters.robustbench.subject import Subject
from ams_addon.attacks import ThreatModel
from ams_addon.attacks.pgd import margin
from ams_addon.attacks.search import margin_search

PROBED_IMAGES = 16
_QUERIES = 40
_TRANSFER_MARGIN = 0.01


def dead_gradients(subject: Subject, x: Tensor, y: Tensor, loss: Callable[[Tensor, Tensor], Tensor]) -> str | None:
    """Whether `loss` gives no usable direction at images that withstood the attacks."""
    with torch.enable_grad():
        point = x.clone().requires_grad_()
        losses = loss(subject.exact(point), y)
        if not losses.requires_grad:
            raise ValueError("The model's output has no gradient, so it cannot be attacked. Is it under no_grad?")
        (gradient,) = torch.autograd.grad(losses.sum(), point, allow_unused=True, materialize_grads=True)
    rows = gradient.reshape(len(x), -1)
    broken, zero = int((~rows.isfinite()).any(1).sum()), int((rows == 0).all(1).sum())
    if broken or zero > len(x) // 10:
        return f"The gradient of {loss.__name__} is NaN for {broken} and zero for {zero} of {len(x)} probed images."
    return None


def black_box_wins(subject: Subject, threat: ThreatModel, x: Tensor, y: Tensor, searched: bool) -> str | None:
    """A few random queries should break next to none of the images that gradient attacks could not."""
    if x.ndim != 4 or min(x.shape[2:]) < 4 or not threat.eps:
        return None
    nearest = margin(subject.logits(x), y).argsort(descending=True)[: 3 * PROBED_IMAGES]
    x, y = x[nearest], y[nearest]
    if not searched:  # PGD misses some easy images of any model, which is no sign of masking
        found = margin_search(subject.quick, subject.exact, x, y, threat, subject.batch_size)
        withstood = subject.logits(found).argmax(1) == y
        x, y = x[withstood], y[withstood]
    x, y = x[:PROBED_IMAGES], y[:PROBED_IMAGES]
    if not len(x):
        return None
    fooled = int((subject.logits(autoattack.square(subject, threat, x, y, _QUERIES)).argmax(1) != y).sum())
    if fooled > 1:
        return f"{_QUERIES} black-box queries broke {fooled} of {len(x)} images that withstood the gradient attacks."
    return None


def transfer_wins(result: Evaluation) -> str | None:
    robust = {name: share for name, share in result.accuracy.items() if name != "clean"}
    transfer = [share for name, share in robust.items() if name.startswith("transfer-")]
    white_box = [share for name, share in robust.items() if not name.startswith("transfer-")]
    if transfer and white_box and min(transfer) < min(white_box) - _TRANSFER_MARGIN:
        return f"Transfer from the surrogate ({min(transfer):.1%}) beats the white-box attacks ({min(white_box):.1%})."
    return None
