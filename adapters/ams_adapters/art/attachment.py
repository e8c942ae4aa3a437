"""Attaches AMS to a built ART trainer, whose own loop still runs."""

import inspect
import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

from art.utils import check_and_transform_label_format
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from ams_adapters.art.fast import FastPath
from ams_adapters.art.hosts import AcceptedScheduler, Host
from ams_adapters.art.tap import Tap, patched
from ams_addon import AMS
from ams_addon.contract.errors import UserError
from ams_addon.contract.options import Count, NonNegative, checked
from ams_addon.plugin import default_interval
from ams_addon.runtime.hardware import half_precision

_FIT_METHODS = ("fit", "fit_generator")


@checked
def with_ams[ARTTrainer](
    trainer: ARTTrainer, weight: NonNegative = 0.5, interval: Count | None = None, *, fast: bool = False, **options: Any
) -> ARTTrainer:
    """Add AMS to an ART trainer, and return the same trainer. `trainer.ams` is its `AMS`.

    Args:
        trainer: AdversarialTrainer, MadryPGD, TRADES, AWP, OAAT or FBF, with a PyTorchClassifier.
        weight: λ.
        interval: epochs between snapshots; by default a tenth of the first `fit`'s epochs.
        fast: also run ART's PGD, the training passes and the teachers on our accelerated path.
        options: passed to `AMS`.

    Example:
        with_ams(trainer, fast=True).fit(x_train, y_train, nb_epochs=200)
    """
    host = Host.of(trainer)
    if hasattr(trainer, "ams"):
        raise UserError("This trainer already has AMS. Call without_ams(trainer) first.")
    attachment = _Attachment(host, weight, interval, options, fast=fast)
    vars(trainer)["ams"] = attachment.ams
    for name in _FIT_METHODS:
        if hasattr(trainer, name):
            setattr(trainer, name, attachment.wrap(getattr(trainer, name)))
    return trainer


def without_ams[ARTTrainer](trainer: ARTTrainer) -> ARTTrainer:
    """Undo `with_ams`, and return the same trainer."""
    if "ams" not in vars(trainer):
        raise UserError("This trainer has no AMS to remove.")
    for name in ("ams", *_FIT_METHODS):
        vars(trainer).pop(name, None)
    return trainer


class _Attachment:
    """ART has no callbacks, so this wraps its step, and tells the epochs by counting steps."""

    def __init__(self, host: Host, weight: float, interval: int | None, options: dict[str, Any], *, fast: bool) -> None:
        self._host = host
        self._classifier = host.trainer.classifier
        self._fast = FastPath(host) if fast else None
        self._interval_unknown = interval is None and options.get("epochs") is None
        self._radius_unchecked = False
        self._steps_done = 0
        self._steps_per_epoch = 0

        defaults: dict[str, Any] = {"probabilities": isinstance(self._classifier.loss, nn.BCELoss)}
        if self._fast:
            defaults["runner"] = self._fast.run_teacher
            defaults["dtype"] = half_precision(self._classifier.device)
        self.ams = AMS(self._classifier.model, weight, 1 if self._interval_unknown else interval, **defaults | options)
        self.ams.remove_hooks()  # the tap looks on instead, and only during a step

    def wrap(self, fit: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(fit)
        def fit_with_ams(*args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(fit).bind(*args, **kwargs)
            call.apply_defaults()
            epochs = self._plan(call.arguments)
            if isinstance(call.arguments.get("scheduler"), LRScheduler):
                call.arguments["scheduler"] = AcceptedScheduler(call.arguments["scheduler"])
            stock_step = getattr(self._host.step_owner, self._host.step_name)
            with ExitStack() as stack:
                stack.enter_context(
                    patched(self._host.step_owner, self._host.step_name, partial(self._step, stock_step))
                )
                if self._fast:
                    stack.enter_context(self._fast.replacing_attacks(epochs * self._steps_per_epoch))
                return fit(*call.args, **call.kwargs)

        return fit_with_ams

    def _plan(self, arguments: dict[str, Any]) -> int:
        """Learn this fit's length from its arguments, and return its number of epochs."""
        trainer = self._host.trainer
        generator = arguments.get("generator")
        epochs = trainer.nb_epochs if arguments["nb_epochs"] is None else arguments["nb_epochs"]
        if generator is None:
            self._steps_per_epoch = math.ceil(len(arguments["x"]) / (arguments["batch_size"] or trainer.batch_size))
            self._host.check_radius(arguments["x"])
        else:
            self._steps_per_epoch = math.ceil((generator.size or 0) / generator.batch_size)
            if self._classifier.clip_values is not None:
                self._host.check_radius(self._classifier.clip_values)
        self._radius_unchecked = generator is not None and self._host.attacks_within_step
        self._steps_done = 0

        if self._interval_unknown and self.ams.bank.epoch == 0:
            if epochs < 2:
                raise UserError("One epoch does not tell how long the run is. Give with_ams interval= or epochs=.")
            self.ams.load_state_dict(self.ams.state_dict() | {"interval": default_interval(epochs)})
        self._interval_unknown = False
        self.ams.bank.check_room(self.ams.bank.epoch + epochs)
        return epochs

    def _step(self, stock_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._radius_unchecked:
            self._host.check_radius(inspect.signature(stock_step).bind(*args, **kwargs).arguments["x_batch"])
            self._radius_unchecked = False
        if self._host.is_fbf:  # it alone insists on one-hot labels
            x, y, *rest = args
            args = (x, check_and_transform_label_format(y, self._classifier.nb_classes), *rest)
        tap = self._tap(self._classifier.model)
        losses_seen = 0

        def add_ams(loss_module: nn.Module, inputs: tuple[Tensor, ...], loss: Tensor) -> Tensor:
            nonlocal losses_seen
            adversarial = tap.claim_adversarial_pass()
            if adversarial is None:  # the attack, or AWP's proxy, is calling the same loss
                return loss
            losses_seen += 1
            if not self.ams.weight:
                return loss
            scale = len(adversarial.inputs) if getattr(loss_module, "reduction", None) == "sum" else 1
            return loss + scale * self.ams.loss(adversarial.inputs, adversarial.output, inputs[1])

        proxy = getattr(self._host.trainer, "_proxy_classifier", None)
        with ExitStack() as stack:
            stack.enter_context(tap.installed_in(self._classifier))
            stack.enter_context(self._classifier.loss.register_forward_hook(add_ams))
            if self._fast and proxy is not None:
                stack.enter_context(self._tap(proxy.model).installed_in(proxy))
            output = stock_step(*args, **kwargs)
        if not losses_seen:  # there are several if a defence enlarges the batch
            raise UserError("ART's step computed no training loss that AMS could join. Is the step customised?")
        self._steps_done += 1
        if self._steps_done % self._steps_per_epoch == 0:  # the step has taken AWP's perturbation off again
            self.ams.end_epoch()
        return output

    def _tap(self, model: nn.Module) -> Tap:
        train_pass = partial(self._fast.run, model) if self._fast else model
        return Tap(model, train_pass, trains_in_eval=self._host.is_fbf or not self._host.attacks_within_step)
