"""Signs that a model hides its gradients, so that gradient attacks overrate it. Each check returns its finding."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ams_addon.attacks import ThreatModel
from ams_addon.attacks.black_box import random_search
from ams_addon.attacks.losses import AttackLoss, cross_entropy, margin
from ams_addon.attacks.pgd import input_gradient
from ams_addon.attacks.search import margin_search
from ams_addon.evaluation.attacks import is_transfer
from ams_addon.evaluation.evaluator import Evaluator
from ams_addon.evaluation.model import PreparedModel
from ams_addon.evaluation.result import Evaluation
from ams_addon.evaluation.statistics import paired_difference
from ams_addon.isolation import autograd_enabled

_SURVIVORS_EXAMINED = 256
_GRADIENTS_PROBED = 32
_IMAGES_QUERIED = 16
_QUERIES = 40
_TRANSFER_MARGIN = 0.01
_TRANSFER_FINDING = "Transfer from the surrogate"


def probe_survivors(evaluator: Evaluator) -> str | None:
    """Look at the images that withstood the white-box attacks so far."""
    result = evaluator.result
    white_box = [name for name in result.attacks if not is_transfer(name)]
    rows = torch.from_numpy(result.survivors).nonzero()[:_SURVIVORS_EXAMINED, 0]
    if not (len(rows) and white_box and result.eps):
        return None
    if any(name.startswith("autoattack") for name in white_box):
        return None  # it has a black-box stage, and checks of its own
    x, y = evaluator.take(rows)
    loss = cross_entropy if all(name.startswith("pgd") for name in white_box) else margin
    finding = _dead_gradients(evaluator.model, x[:_GRADIENTS_PROBED], y[:_GRADIENTS_PROBED], loss)
    return finding or _black_box_wins(evaluator.model, evaluator.threat, x, y, searched="fast" in white_box)


def check_transfer(result: Evaluation, others: Sequence[Evaluation] = ()) -> None:
    """Add the finding, or bring it up to date, if examples from a surrogate beat those made on the model itself.

    `others` evaluate the same model under the same threat on other images, so only a gap beyond their intervals counts.
    """
    result.findings = [finding for finding in result.findings if not finding.startswith(_TRANSFER_FINDING)]
    white_box = [name for name in result.attacks if not is_transfer(name)]
    if not white_box:
        return
    strongest = min(white_box, key=result.accuracy.__getitem__)
    own = result.accuracy[strongest]
    wins = []
    for name in filter(is_transfer, result.attacks):
        gap = paired_difference(result.correct[strongest][None].astype(float) - result.correct[name])
        if gap.mean > _TRANSFER_MARGIN and gap.low > 0:
            wins.append(result.accuracy[name])
    for other in others:
        clearly_lower = (name for name in other.attacks if other.intervals[name][1] < result.intervals[strongest][0])
        wins += [other.accuracy[name] for name in filter(is_transfer, clearly_lower)]
    if wins:
        result.findings.append(f"{_TRANSFER_FINDING} ({min(wins):.1%}) beats the white-box attacks ({own:.1%}).")


def _dead_gradients(model: PreparedModel, x: Tensor, y: Tensor, loss: AttackLoss) -> str | None:
    with autograd_enabled():
        gradients = input_gradient(lambda point: loss(model.exact(point), y), x).flatten(1)
    not_finite = int((~gradients.isfinite()).any(1).sum())
    zero = int((gradients == 0).all(1).sum())
    if not_finite or zero > len(x) // 10:
        return f"The gradient of {loss.__name__} is NaN for {not_finite} and zero for {zero} of {len(x)} probed images."
    return None


def _black_box_wins(model: PreparedModel, threat: ThreatModel, x: Tensor, y: Tensor, *, searched: bool) -> str | None:
    """A few random queries should break next to none of the images that gradient attacks could not."""
    rows = margin(model.logits(x), y).argsort(descending=True)[: 3 * _IMAGES_QUERIED]
    if not searched:  # PGD misses some easy images of any model, which is no sign of masking
        found = margin_search(model.approximate, model.exact, x[rows], y[rows], threat, model.batch_size)
        rows = rows[model.logits(found).argmax(1) == y[rows]]
    rows = rows[:_IMAGES_QUERIED]
    if not len(rows):
        return None
    found = random_search(model.exact, x[rows], y[rows], threat, _QUERIES)
    fooled = int((model.logits(found).argmax(1) != y[rows]).sum())
    if fooled > 1:
        return f"{_QUERIES} black-box queries broke {fooled} of {len(rows)} images that withstood the gradient attacks."
    return None
