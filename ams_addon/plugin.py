"""`AMS`: a bank of teachers and a weight, the object that a training loop or an adapter attaches."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ams_addon.bank import StageTeacherBank
from ams_addon.contract.errors import UserError
from ams_addon.contract.inputs import Inputs
from ams_addon.contract.logits import Selector, check_not_probabilities, select_logits
from ams_addon.contract.options import Count, NonNegative, Positive, checked
from ams_addon.isolation import uncompiled
from ams_addon.loss import rlc_kd_loss
from ams_addon.modules import first_float_tensor
from ams_addon.watching.matching import adversarial_batch, check_came_from
from ams_addon.watching.passes import passes_behind
from ams_addon.watching.values import ValueChecks
from ams_addon.watching.watcher import RESUMED_WITHOUT_TEACHERS, PassWatcher, ResumeWatcher

LONG_EPOCH_STEPS = 2000
_STEPS_MATCHED = 3  # in which `loss` checks where its logits came from
_KEY_IN_OPTIMIZER = "ams"
_FORGOTTEN = "ams.loss() ran {} times and ams.end_epoch() never. Call it after each epoch, or no teacher will join."


def default_interval(epochs: int, stages: float = 10) -> int:
    """The interval that splits a run into `stages` stages: the paper's 20 at 200 epochs."""
    return max(1, round(epochs / stages))


class AMS:
    """Adds AMS to a training loop in two lines.

    Args:
        model: the student.
        weight: λ, the weight of the distillation term.
        interval: epochs between snapshots. Give this or `epochs`.
        epochs: the run's length; an omitted interval is a tenth of it.
        reweight: False weights the teachers equally.
        temperature: see `rlc_kd_loss`.
        ignore_index: samples with this label contribute nothing.
        probabilities: declares that the model ends in a softmax or a sigmoid.
        select: the index, key or function that finds the logits in a tuple or dict output.
        watch: look on as the model is called, so that `add_to` can find the adversarial batch and its logits.
        check: False skips the checks of each batch, and the warnings about `end_epoch()` and about resuming.
        bank_options: those of `StageTeacherBank`, such as `teachers_per_step`, `max_teachers` and `dtype`.

    Example:
        ams = AMS(model, epochs=200)
        loss = base_loss + ams.loss(x_adv, logits, y)  # every step
        ams.end_epoch()                                # every epoch
    """

    _steps = 0

    @checked
    def __init__(
        self,
        model: nn.Module,
        weight: NonNegative = 0.5,
        interval: Count | None = None,
        *,
        epochs: Count | None = None,
        reweight: bool = True,
        temperature: Positive = 1.0,
        ignore_index: int = -100,
        probabilities: bool = False,
        select: Selector = None,
        watch: bool = False,
        check: bool = True,
        **bank_options: Any,
    ) -> None:
        if interval is None:
            if epochs is None:
                raise UserError("Give interval= (epochs between snapshots) or epochs= (the length of the run).")
            interval = default_interval(epochs)
        self.weight = weight
        self.reweight = reweight
        self.temperature = temperature
        self.ignore_index = ignore_index
        self.probabilities = probabilities
        self.select = select
        self.check = check
        self.bank = StageTeacherBank(model, interval, select=select, **bank_options)
        self.teacher_logits: Tensor | None = None  # of the latest step, for logging
        self._watch = watch
        self._has_seen_an_attack = False
        self._values = ValueChecks(ignore_index)
        self._passes = PassWatcher(model if watch or (check and weight) else None, outputs=watch)
        self._resuming = ResumeWatcher(model if check and weight else None)
        if epochs is not None:
            self.bank.check_room(epochs)
            if interval >= epochs and weight:
                warnings.warn(f"No teacher will join: {epochs} epoch(s), and an interval of {interval}.", stacklevel=3)

    def loss(self, x_adv: Inputs, logits: Any, labels: Tensor, *, heads: Sequence[int] | None = None) -> Tensor:
        """λ times the distillation loss, a scalar.

        Args:
            x_adv: what the student was given: a tensor, a tuple of its arguments, or a dict of its keywords.
            logits: the student's own output on `x_adv`, [batch, classes], with its graph.
            labels: in any form that `rlc_kd_loss` takes.
            heads: for the logits of several heads side by side, each head's width. `labels` is then [batch, heads],
                and the heads' losses are averaged.

        Raises:
            UserError: in the first steps, if `logits` came from a pass of the model on anything but `x_adv`.
        """
        return uncompiled(self._checked_loss)(x_adv, logits, labels, heads)

    def add_to(self, loss: Tensor, x: Inputs, labels: Tensor) -> Tensor:
        """`loss` plus the AMS term, for a loss function that hides its adversarial batch. It needs `watch=True`.

        Of the model's passes that `loss` was computed from, the adversarial one is that which is not the clean batch.
        Teachers get what the model got in that pass, and the student makes no further one.

        Args:
            loss: the step's loss, as a mean over the batch, before any scaling.
            x: the clean batch. The loss function may normalise it.
            labels: in any form that `rlc_kd_loss` takes.

        Raises:
            UserError: where the adversarial pass cannot be told.

        Example:
            ams = AMS(model, epochs=200, watch=True)
            loss = ams.add_to(trades_loss(model, x, y, optimizer), x, y)
        """
        return uncompiled(self._add_to)(loss, x, labels)

    def save_with(self, optimizer: torch.optim.Optimizer) -> None:
        """Put the teachers into `optimizer.state_dict()`, and take them back in `optimizer.load_state_dict()`.

        A script that saves and restores its optimiser then resumes with them. Call this before it does either, and
        call `end_epoch()` before it saves.
        """
        optimizer.register_state_dict_post_hook(lambda _, state: state | {_KEY_IN_OPTIMIZER: self.state_dict()})
        optimizer.register_load_state_dict_pre_hook(self._load_from_optimizer)

    def remove_hooks(self) -> None:
        """Take our hooks off the model. Without `watch` they go by themselves, within the first steps."""
        self._passes.stop()
        self._resuming.stop()

    def end_epoch(self) -> None:
        """Count an epoch. Every `interval` epochs, a snapshot of the model joins the teachers."""
        self._resuming.stop()
        self._values.raise_if_labels_strayed()
        self.bank.end_epoch()

    def state_dict(self) -> dict[str, Any]:
        """The bank's state. The weight and the other options stay with the constructor."""
        return self.bank.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over the teachers, the interval and the place within the stage from `state_dict()`."""
        self.bank.load_state_dict(state)
        self._resuming.stop()

    def __repr__(self) -> str:
        bank = self.bank
        return f"AMS(weight={self.weight}, interval={bank.interval}, epoch={bank.epoch}, teachers={len(bank)})"

    def __del__(self) -> None:
        # Inside a teacher, a copy of this object has no bank.
        if 1 < self._steps < LONG_EPOCH_STEPS and getattr(self.bank, "epoch", None) == 0:
            warnings.warn(_FORGOTTEN.format(self._steps), stacklevel=2)

    def _load_from_optimizer(self, _: torch.optim.Optimizer, state: dict[str, Any]) -> None:
        if _KEY_IN_OPTIMIZER in state:
            self.load_state_dict(state.pop(_KEY_IN_OPTIMIZER))
        elif self.bank.epoch == 0:
            self._resuming.stop()
            warnings.warn(RESUMED_WITHOUT_TEACHERS.format("The optimiser was saved without AMS"), stacklevel=2)

    def _add_to(self, loss: Tensor, x: Inputs, labels: Tensor) -> Tensor:
        if not (self._watch and self._passes.active):
            raise UserError("add_to needs an AMS that watches its model: AMS(model, ..., watch=True).")
        if not isinstance(loss, Tensor):
            raise UserError(f"add_to takes the loss as a tensor, not a {type(loss).__name__}.")
        if not (self.weight and torch.is_grad_enabled()):
            return loss
        passes = passes_behind(loss)
        if not passes:
            raise UserError(
                "This loss rests on no pass of the watched model. Call add_to before any detach(), and give AMS the "
                "very object that the loss function calls, as model(x)."
            )
        batch = adversarial_batch(passes, x)
        if batch is None and not self._has_seen_an_attack:
            raise UserError(
                "This loss rests only on the clean batch x. Pass the clean batch as x, not the adversarial one, and "
                "call add_to only once the loop attacks."
            )
        if batch is None:  # an attack may leave a batch as it was
            return loss
        self._has_seen_an_attack = True
        logits = select_logits(batch.output, self.select)[batch.rows]
        return loss + self._loss(self._for_teachers(batch.inputs), logits, labels, heads=None)

    def _for_teachers(self, inputs: Inputs) -> Inputs:
        """A wrapper may have moved the inputs to the model's device, and autocast may have been on."""
        like = first_float_tensor(self.bank.model)
        return tree_map_only(Tensor, lambda each: each.to(like if each.is_floating_point() else like.device), inputs)

    def _checked_loss(self, x_adv: Inputs, logits: Any, labels: Tensor, heads: Sequence[int] | None) -> Tensor:
        if self.check and self._passes.active:
            check_came_from(passes_behind(logits), x_adv)
        return self._loss(x_adv, logits, labels, heads)

    def _loss(self, x_adv: Inputs, logits: Any, labels: Tensor, heads: Sequence[int] | None) -> Tensor:
        student = select_logits(logits, self.select)
        teachers = self.bank(x_adv) if self.weight and len(student) else student.new_empty(0, *student.shape)
        if self.check:
            self._check_step(student)
        if self.probabilities:
            student = _logits_from_probabilities(student, binary=student[:1].numel() == 1)
            teachers = _logits_from_probabilities(teachers, binary=student[:1].numel() == 1)
        self.teacher_logits = teachers
        if heads is None:
            return self.weight * self._distil(student, teachers, labels)
        per_head = zip(student.split(list(heads), -1), teachers.split(list(heads), -1), labels.T, strict=True)
        return self.weight * torch.stack([self._distil(*head) for head in per_head]).mean()

    def _distil(self, student: Tensor, teachers: Tensor, labels: Tensor) -> Tensor:
        return rlc_kd_loss(
            student,
            teachers,
            labels,
            reweight=self.reweight,
            temperature=self.temperature,
            ignore_index=self.ignore_index,
            check=self.check and self._values.are_due(student, teachers, labels),
        )

    def _check_step(self, student: Tensor) -> None:
        if self._steps == 0 and not self.probabilities:
            check_not_probabilities(student, cure="Remove its softmax, or pass probabilities=True.")
        self._steps += 1
        self._resuming.before_step()
        if self._steps == _STEPS_MATCHED and not self._watch:
            self._passes.stop()
        if self._steps == LONG_EPOCH_STEPS and self.bank.epoch == 0:
            warnings.warn(_FORGOTTEN.format(self._steps) + " (Fine if one epoch is longer than that.)", stacklevel=3)


def _logits_from_probabilities(probabilities: Tensor, *, binary: bool) -> Tensor:
    if binary:
        return probabilities.float().logit(eps=1e-7)
    return probabilities.float().clamp(min=torch.finfo(torch.float32).tiny).log()
