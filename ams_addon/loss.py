"""The AMS loss: distillation from several teachers with reweighting-based loss correction (RLC)."""

import math

import torch
from torch import Tensor

from ams_addon.outputs import label_distribution, looks_like_probabilities


def kl_divergence(log_target: Tensor, log_prediction: Tensor) -> Tensor:
    """KL(target ‖ prediction) over the last axis, from log-probabilities, with 0·log 0 = 0."""
    gap = torch.where(log_target.isneginf(), 0.0, log_target - log_prediction)
    return (log_target.exp() * gap).sum(-1)


def teacher_weights(teacher_logits: Tensor, targets: Tensor) -> Tensor:
    """Each teacher's share of each sample, [teachers, batch]: its confidence in the label, normalised (Eq. 7).

    A softmax over log-confidences has no 0/0 to guard, so samples that every teacher gets badly wrong keep their
    full weight. For soft `targets` the confidence is the expected probability.
    """
    return (teacher_logits.log_softmax(-1) + targets.log()).logsumexp(-1).softmax(0)


def rlc_kd_loss(
    student_logits: Tensor,
    teacher_logits: Tensor,
    labels: Tensor,
    *,
    reweight: bool = True,
    temperature: float = 1.0,
    reduction: str = "mean",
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

    Raises:
        ValueError: for shapes that do not match, labels out of range, or probabilities in place of logits.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive, not {temperature}.")
    student, teachers = _comparable_logits(student_logits, teacher_logits)
    targets = label_distribution(labels.to(student.device), len(student), student.shape[1], ignore_index, check)
    counted = targets.sum(1) > 0

    if len(teachers) == 0:
        per_sample = student[:, :0].sum(1)  # `0 * student` would be NaN for a masked logit
    else:
        if check:
            _check_values(student_logits, teacher_logits)
        targets = torch.where(counted[:, None], targets, 1.0)
        weights = teacher_weights(teachers, targets) if reweight else teachers.new_full((1, 1), 1 / len(teachers))
        if check and weights.isnan().any():
            raise ValueError("No teacher can be weighted: the true class is -inf in all of them, or one gives NaN.")
        divergences = kl_divergence((teachers / temperature).log_softmax(-1), (student / temperature).log_softmax(-1))
        per_sample = torch.where(counted, (weights * divergences).sum(0) * temperature**2, 0.0)

    if reduction == "none":
        return per_sample
    return per_sample.sum() if reduction == "sum" else per_sample.sum() / counted.sum().clamp(min=1)


def _comparable_logits(student: Tensor, teachers: Tensor) -> tuple[Tensor, Tensor]:
    if student.ndim == 1:
        student, teachers = student[:, None], teachers[..., None] if teachers.ndim == 2 else teachers
    if student.ndim != 2 or (len(teachers) and teachers.shape[1:] != student.shape):
        raise ValueError(
            "Expected student logits [batch, classes] and teacher logits [teachers, batch, classes], got "
            f"{tuple(student.shape)} and {tuple(teachers.shape)}. If the model's head was replaced, start a new bank."
        )
    dtype = torch.promote_types(student.dtype, torch.float32)
    student, teachers = student.to(dtype), teachers.detach().to(student.device, dtype)
    if student.shape[1] == 1:
        return torch.nn.functional.pad(student, (1, 0)), torch.nn.functional.pad(teachers, (1, 0))
    return student, teachers


def _check_values(student: Tensor, teachers: Tensor) -> None:
    if looks_like_probabilities(student) and looks_like_probabilities(teachers):
        raise ValueError("These are probabilities, not logits. Remove the softmax, or pass their logarithms.")
    if (student.isneginf() & ~teachers.to(student.device).isneginf()).any():
        raise ValueError("The student gives -inf to a class that a teacher allows, so their divergence is infinite.")
