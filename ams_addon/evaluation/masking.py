"""Signs that a model hides its gradients, so that gradient attacks overrate it. Each check returns its finding."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ams_addon.attacks import ThreatModel
from ams_addon.attacks.fast import Audit, Standings, audit_survivors, search_by_gradient
from ams_addon.attacks.fast.audit import BLACK_BOX
from ams_addon.attacks.losses import AttackLoss, cross_entropy, margin
from ams_addon.attacks.pgd import input_gradient
from ams_addon.evaluation.attacks import is_transfer
from ams_addon.evaluation.evaluator import Evaluator
from ams_addon.evaluation.model import PreparedModel
from ams_addon.evaluation.result import Evaluation
from ams_addon.evaluation.statistics import paired_difference
from ams_addon.isolation import autograd_enabled

_SURVIVORS_EXAMINED = 256
_GRADIENTS_PROBED = 32
_IMAGES_AUDITED = 64
_BLACK_BOX_TOLERANCE = 0.002  # of the images; AutoAttack's own threshold for Square
_AUDIT_TOLERANCE = 0.01
_TRANSFER_MARGIN = 0.01
_TRANSFER_FINDING = "Transfer from the surrogate"


def probe_survivors(evaluator: Evaluator) -> str | None:
    """Look at the images that withstood the white-box attacks so far."""
    result = evaluator.result
    white_box = [name for name in result.attacks if not is_transfer(name)]
    rows = torch.from_numpy(result.survivors).nonzero()[:_SURVIVORS_EXAMINED, 0]
    if not (white_box and result.eps):
        return None
    if any(name.startswith("autoattack") for name in white_box):
        return None  # it has a black-box stage, and checks of its own
    if not len(rows):
        return None if result.audit is None else _audit_wins(result.audit, result.images)
    x, y = evaluator.take(rows)
    loss = cross_entropy if all(name.startswith("pgd") for name in white_box) else margin
    finding = _dead_gradients(evaluator.model, x[:_GRADIENTS_PROBED], y[:_GRADIENTS_PROBED], loss)
    if finding is not None:
        return finding
    if result.audit is not None:
        return _audit_wins(result.audit, result.images)
    return _audit_wins(_audit_nearest(evaluator.model, evaluator.threat, x, y), len(x))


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


def _audit_nearest(model: PreparedModel, threat: ThreatModel, x: Tensor, y: Tensor) -> Audit:
    """The first rounds of the audit, on those nearest to failing."""
    rows = margin(model.logits(x), y).argsort(descending=True)[:_IMAGES_AUDITED]
    standings = Standings(model.approximate, model.exact, x[rows], y[rows], threat, model.batch_size)
    search_by_gradient(standings)  # PGD misses some easy images of any model, which is no sign of masking
    return audit_survivors(standings, escalate=False)


def _audit_wins(audit: Audit, images: int) -> str | None:
    """Where gradients tell the truth, the audit breaks next to nothing."""
    total = sum(audit.broken.values())
    black_box = audit.broken[BLACK_BOX]
    if black_box <= max(1, _BLACK_BOX_TOLERANCE * images) and total <= max(1, _AUDIT_TOLERANCE * images):
        return None
    return (
        f"Its gradients mislead: of {audit.examined:,} images that withstood them, {total - black_box:,} fell to "
        f"restarts on a smoothed gradient and {black_box:,} to a black-box search."
    )
