"""Attaches AMS to a built ART trainer, whose own loop still runs."""

import inspect
import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any, TypeVar

import torch
from art.utils import check_and_transform_label_format
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from ams_adapters.art.fast import FastPath
from ams_adapters.art.hosts import AcceptedScheduler, Host
from ams_adapters.art.tap import Tap, patched
from ams_addon import AMS
from ams_addon.plugin import default_interval
from ams_addon.training.acceleration import has_fast_bf16

ARTTrainer = TypeVar("ARTTrainer")


def with_ams(
    trainer: ARTTrainer, weight: float = 0.5, interval: int | None = None, *, fast: bool = False, **options: Any
) -> ARTTrainer:
    """Add AMS to an ART trainer, and return the same trainer. `trainer.ams` is its `AMS`.

    Args:
        trainer: AdversarialTrainer, MadryPGD, TRADES, AWP, OAAT or FBF, with a PyTorchClassifier.
        interval: epochs between snapshots; by default a tenth of the first `fit`'s epochs.
        fast: also run ART's PGD, the training passes and the teachers on our accelerated path.
        options: passed to `AMS`.
    """
    host = Host.of(trainer)
    if hasattr(trainer, "ams"):
        raise ValueError("This trainer already has AMS. Call without_ams(trainer) first.")
    attachment = _Attachment(host, weight, interval, fast, options)
    vars(trainer)["ams"] = attachment.ams
    for name in ("fit", "fit_generator"):
        if hasattr(trainer, name):
            setattr(trainer, name, attachment.wrap(getattr(trainer, name)))
    return trainer


def without_ams(trainer: ARTTrainer) -> ARTTrainer:
    """Undo `with_ams`."""
    if "ams" not in vars(trainer):
        raise ValueError("This trainer has no AMS to remove.")
    for name in ("ams", "fit", "fit_generator"):
        vars(trainer).pop(name, None)
    return trainer


class _Attachment:
    def __init__(self, host: Host, weight: float, interval: int | None, fast: bool, options: dict[str, Any]) -> None:
        self.host, self.classifier = host, host.trainer.classifier
        self.model = self.classifier.model
        if fast and has_fast_bf16(self.classifier.device):
            options.setdefault("dtype", torch.bfloat16)
        options.setdefault("probabilities", isinstance(self.classifier.loss, nn.BCELoss))
        self._interval_unknown = interval is None and options.get("epochs") is None
        self.ams = AMS(self.model, weight, 1 if self._interval_unknown else interval, **options)
        self._fast = FastPath(host, self.model) if fast else None
        if self._fast:
            self.ams.bank.call = self._fast.teach
        self._steps_done = self._steps_per_epoch = 0

    def wrap(self, fit: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(fit)
        def fit_with_ams(*args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(fit).bind(*args, **kwargs)
            call.apply_defaults()
            self._plan(call.arguments)
            if isinstance(call.arguments.get("scheduler"), LRScheduler):
                call.arguments["scheduler"] = AcceptedScheduler(call.arguments["scheduler"])
            owner, name = self.host.step_owner, self.host.step_name
            with ExitStack() as stack:
                stack.enter_context(patched(owner, name, partial(self._step, getattr(owner, name))))
                if self._fast:
                    stack.enter_context(self._fast.replacing_attacks())
                return fit(*call.args, **call.kwargs)

        return fit_with_ams

    def _plan(self, arguments: dict[str, Any]) -> None:
        """ART has no callbacks, so epochs are told by counting steps."""
        trainer, generator = self.host.trainer, arguments.get("generator")
        epochs = trainer.nb_epochs if arguments["nb_epochs"] is None else arguments["nb_epochs"]
        if generator is None:
            size, batch_size = len(arguments["x"]), arguments["batch_size"] or trainer.batch_size
            self.host.check_radius(arguments["x"])
        else:
            size, batch_size = generator.size or 0, generator.batch_size
            if self.classifier.clip_values is not None:
                self.host.check_radius(self.classifier.clip_values)
        if self._interval_unknown and self.ams.bank.epoch == 0:
            if epochs < 2:
                raise ValueError("One epoch does not tell how long the run is. Give with_ams interval= or epochs=.")
            self.ams.bank.interval = default_interval(epochs)
        self._interval_unknown = False
        self.ams.bank.check_room(self.ams.bank.epoch + epochs)
        self._steps_done, self._steps_per_epoch = 0, math.ceil(size / batch_size)
        self._radius_unchecked = generator is not None and self.host.attacks_within_step
        if self._fast:
            self._fast.planned_steps = epochs * self._steps_per_epoch

    def _step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._radius_unchecked:
            self.host.check_radius(inspect.signature(step).bind(*args, **kwargs).arguments["x_batch"])
            self._radius_unchecked = False
        if self.host.is_fbf:  # it alone insists on one-hot labels
            args = (args[0], check_and_transform_label_format(args[1], self.classifier.nb_classes), *args[2:])
        tap, additions = self._tap(self.model), 0

        def add_ams(loss_module: nn.Module, inputs: tuple[Tensor, ...], loss: Tensor) -> Tensor:
            nonlocal additions
            if tap.latest is None:  # the attack, or AWP's proxy, is calling the same loss
                return loss
            (x_adv, logits), tap.latest = tap.latest, None
            additions += 1
            if not self.ams.weight:
                return loss
            scale = len(x_adv) if getattr(loss_module, "reduction", None) == "sum" else 1
            return loss + scale * self.ams.loss(x_adv, logits, inputs[1])

        with ExitStack() as stack:
            stack.enter_context(tap.installed_in(self.classifier))
            stack.enter_context(self.classifier.loss.register_forward_hook(add_ams))
            if self._fast and (proxy := getattr(self.host.trainer, "_proxy_classifier", None)):
                stack.enter_context(self._tap(proxy.model).installed_in(proxy))
            output = step(*args, **kwargs)
        if additions != 1:
            raise RuntimeError(f"Expected one training loss in ART's step and saw {additions}. Is the step customised?")
        self._steps_done += 1
        if self._steps_done % self._steps_per_epoch == 0:  # the step has taken AWP's perturbation off again
            self.ams.end_epoch()
        return output

    def _tap(self, model: nn.Module) -> Tap:
        trains_in_eval = self.host.is_fbf or not self.host.attacks_within_step
        return Tap(model, partial(self._fast.run, model) if self._fast else None, trains_in_eval)
