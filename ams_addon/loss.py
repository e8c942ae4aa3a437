"""The AMS loss: distillation from several teachers with reweighting-based loss correction (RLC)."""

from typing import Literal

import torch
from torch import Tensor

from ams_addon.contract.errors import UserError
from ams_addon.contract.labels import label_distribution
from ams_addon.contract.logits import at_least_float32, check_not_probabilities, with_two_classes
from ams_addon.contract.options import Positive, check_option

Reduction = Literal["mean", "sum", "none"]


def kl_divergence(log_target: Tensor, log_prediction: Tensor) -> Tensor:
    """KL(target ‖ prediction) over the last axis, from log-probabilities, with 0·log 0 = 0."""
    gap = torch.where(log_target.isneginf(), 0.0, log_target - log_prediction)
    return (log_target.exp() * gap).sum(-1)


def teacher_weights(teacher_logits: Tensor, targets: Tensor) -> Tensor:
    """Each teacher's share of each sample, [teachers, batch]: its confidence in the label, normalised (Eq. 7).

    A softmax over log-confidences has no 0/0 to guard, so samples that every teacher gets badly wrong keep their
    full weight. For soft `targets`, [batch, classes], the confidence is the expected probability.
    """
    log_confidences = (teacher_logits.log_softmax(-1) + targets.log()).logsumexp(-1)
    return log_confidences.softmax(0)


def rlc_kd_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    labels: Tensor,
    *,
    reweight: bool = True,
    temperature: Positive = 1.0,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    check: bool = True,
) -> Tensor:
    """Eq. 8 of the AMS paper without λ: Σ_j a_j KL(teacher_j ‖ student), a_j ∝ teacher_j's probability of the label.

    Args:
        student_logits: [batch, classes]. A single logit z stands for the two logits (0, z).
        teacher_logits: [teachers, batch, classes]. With no teachers the loss is a zero that back-propagates.
        labels: class indices, [batch] or [batch, 1]; or one-hot or soft rows, [batch, classes].
        reweight: False weights the teachers equally (the paper's ablation).
        temperature: softens both sides of the KL, which is scaled by its square. The weights do not change.
        reduction: "mean" over the samples that are not ignored, "sum" or "none".
        ignore_index: samples with this label contribute nothing.
        check: False skips the checks that read values, and with them every host synchronisation.

    Returns:
        A scalar in at least float32, or [batch] for the reduction "none".

    Raises:
        UserError: for shapes that do not match, labels out of range, or probabilities in place of logits.

    Example:
        loss = F.cross_entropy(logits, y) + 0.5 * rlc_kd_loss(logits, bank(x_adv), y)
    """
    if not torch.compiler.is_compiling():
        check_option("reduction", reduction, Reduction)
        check_option("temperature", temperature, Positive)
    student, teachers = _comparable_logits(student_logits, teacher_logits)
    batch, classes = student.shape
    labels = labels.to(student.device, non_blocking=student.is_cuda)
    targets = label_distribution(labels, batch, classes, ignore_index=ignore_index, check=check)
    counted = targets.sum(1) > 0

    if len(teachers) == 0:
        per_sample = student[:, :0].sum(1)  # `0 * student` would be NaN for a masked logit
    else:
        targets = torch.where(counted[:, None], targets, 1.0)
        weights = teacher_weights(teachers, targets) if reweight else teachers.new_full((1, 1), 1 / len(teachers))
        if check:
            check_not_probabilities(student_logits, teacher_logits, cure="Remove its softmax, or pass logarithms.")
            _check_finite(student, teachers, weights)
        log_teachers = (teachers / temperature).log_softmax(-1)
        log_student = (student / temperature).log_softmax(-1)
        weighted = (weights * kl_divergence(log_teachers, log_student)).sum(0)
        per_sample = torch.where(counted, weighted * temperature**2, 0.0)

    if reduction == "none":
        return per_sample
    if reduction == "sum":
        return per_sample.sum()
    return per_sample.sum() / counted.sum().clamp(min=1)


def _comparable_logits(student: Tensor, teachers: Tensor) -> tuple[Tensor, Tensor]:
    """[batch, classes] and [teachers, batch, classes], on one device and in one type."""
    if student.ndim == 1:
        student = student[:, None]
        teachers = teachers[..., None] if teachers.ndim == 2 else teachers
    if student.ndim != 2 or (len(teachers) and teachers.shape[1:] != student.shape):
        raise UserError(
            "Expected student logits [batch, classes] and teacher logits [teachers, batch, classes], got "
            f"{tuple(student.shape)} and {tuple(teachers.shape)}. If the model's head was replaced, start a new bank."
        )
    student = at_least_float32(student)
    teachers = teachers.detach().to(student)
    return with_two_classes(student), with_two_classes(teachers)


def _check_finite(student: Tensor, teachers: Tensor, weights: Tensor) -> None:
    if (student.isneginf() & ~teachers.isneginf()).any():
        raise UserError("The student gives -inf to a class that a teacher allows, so their divergence is infinite.")
    if weights.isnan().any():
        raise UserError("No teacher can be weighted: the true class is -inf in all of them, or one gives NaN.")
