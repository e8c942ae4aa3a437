"""Projected gradient ascent on the input."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ams_addon.attacks.attacker import Attacker
from ams_addon.attacks.losses import AttackLoss, cross_entropy
from ams_addon.attacks.threat import ThreatModel, format_radius, largest_per_sample
from ams_addon.contract.errors import UserError
from ams_addon.contract.inputs import as_floats
from ams_addon.contract.logits import WRAP_CURE, at_least_float32, select_logits, with_two_classes
from ams_addon.contract.options import Natural, NonNegative, Positive, check_fields
from ams_addon.isolation import autograd_enabled, eval_mode, forked_randomness, usable_in_autograd
from ams_addon.modules import unwrap

Start = Literal["uniform", "gaussian", "clean"]

_GAUSSIAN_START_DEVIATION = 0.001


def ascend(
    loss_at: Callable[[Tensor], Tensor],
    x: Tensor,
    start: Tensor,
    threat: ThreatModel,
    step_sizes: Iterable[float],
    *,
    check: bool = True,
) -> Tensor:
    """Climb `loss_at` from `start`, staying within `threat` of `x`. Only the input's gradient is computed.

    Args:
        loss_at: from a point shaped like `x` to a loss per sample, or their sum.
        x: the clean inputs, [batch, ...].
        start: the first point.
        threat: the ball and the bounds.
        step_sizes: one for each step.
        check: False skips the checks of `x` and of the first gradient, and with them every host synchronisation.

    Returns:
        The last point, shaped like `x`, without a graph.
    """
    check = check and not (x.is_cuda and torch.cuda.is_current_stream_capturing())
    if check:
        threat.check_inputs(x)
    with autograd_enabled():
        project = threat.projection(x.detach())
        x_adv = usable_in_autograd(start.detach())
        for step, step_size in enumerate(step_sizes):
            gradient = input_gradient(loss_at, x_adv)
            if step == 0:
                if check:
                    check_gradient(gradient)
                # In half precision the KL's gradient can vanish so near x. Moving outward gets it going.
                gradient = torch.where(largest_per_sample(gradient) > 0, gradient, x_adv - x.detach())
            x_adv = project(x_adv.add(threat.direction(gradient), alpha=step_size))
    return x_adv


def input_gradient(loss_at: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The gradient of `loss_at(x).sum()`, shaped like `x`. Call it with autograd enabled."""
    point = x.detach().requires_grad_()
    loss = loss_at(point).sum()
    gradient = torch.autograd.grad(loss, point, allow_unused=True)[0] if loss.requires_grad else None
    if gradient is None:
        raise UserError(
            "The model's output has no gradient with respect to its input, so it cannot be attacked. "
            "Does its forward use no_grad, detach or NumPy?"
        )
    return gradient


def check_gradient(gradient: Tensor) -> None:
    """Refuse an input gradient that is mostly NaN. The attack would stand still, and the model would look robust."""
    share = gradient.isnan().float().mean().item()
    if share > 0.5:
        raise UserError(
            f"{share:.0%} of the model's input gradient is NaN, so the attack cannot move. "
            "Look for a square root, logarithm or division at zero in its forward."
        )


@dataclass(frozen=True)
class PGD:
    """Projected gradient descent's attack (Madry et al., 2018). The perturbation is float32 in any precision.

    The steps must be able to reach the radius: together all of it, or half of it after a uniform start.

    Args:
        threat: the norm, radius and bounds.
        steps: the number of gradient steps.
        step_size: by default the threat model's customary step, lengthened if the steps are too few for it.
        start: "uniform" in the ball, "gaussian" (0.001·noise, as in TRADES) or "clean".
        allow_short: keep steps that cannot reach the radius, such as to study a weak attack.
        noise: first move the image at random by up to this many radii. The ball is then centred there. See `NFGSM`.

    Example:
        x_adv = PGD(ThreatModel("Linf", "8/255"), steps=10)(model, x, y)
    """

    threat: ThreatModel = field(default_factory=ThreatModel)
    steps: Natural = 10
    step_size: Positive | None = None
    start: Start = "uniform"
    allow_short: bool = False
    noise: NonNegative = 0.0

    def __post_init__(self) -> None:
        check_fields(self)
        if not isinstance(self.threat, ThreatModel):
            raise UserError(f"PGD's first argument is a ThreatModel, not a {type(self.threat).__name__}.")
        if self.step_size is not None and self.falls_short() and not self.allow_short:
            covered = self.steps * self.step_size / self.threat.eps
            raise UserError(
                f"{self.steps} step(s) of {format_radius(self.step_size)} cover {covered:.0%} of the radius "
                f"{self.threat}. Omit step_size, so that it follows the radius, or set allow_short."
            )

    @property
    def step_length(self) -> float:
        """The length of each step, whether it was given or follows from the radius."""
        if self.step_size is not None:
            return self.step_size
        if self.falls_short() and not self.allow_short:
            return self._distance_to_cover() / self.steps
        return self.threat.default_step

    def falls_short(self) -> bool:
        """Whether steps of the given size, or else of the customary one, cannot reach the radius."""
        covered = self.steps * (self.step_size or self.threat.default_step)
        return self.steps > 0 and covered < 0.99 * self._distance_to_cover()  # as people round, 0.031 for 8/255

    def __call__(
        self,
        model: Callable[..., Any],
        x: Tensor,
        labels: Tensor,
        loss: AttackLoss = cross_entropy,
        *,
        check: bool = True,
    ) -> Tensor:
        """Adversarial examples, shaped like `x`, for `model` in whatever mode it is in. For `check`, see `ascend`."""
        with autograd_enabled():
            labels = usable_in_autograd(labels)

        def loss_at(point: Tensor) -> Tensor:
            logits = select_logits(model(point), cure=WRAP_CURE).float()
            return loss(with_two_classes(logits) if loss is cross_entropy else logits, labels)

        return self.maximise(loss_at, x, check=check)

    def on(self, model: nn.Module) -> "BoundAttack":
        """This attack as `attack(x, y)` for your own loop, on the accelerated path.

        Example:
            attack = PGD(ThreatModel("Linf", "8/255")).on(model)
            x_adv = attack(x, y)
        """
        return BoundAttack(self, model)

    def scaled(self, factor: float) -> "PGD":
        """This attack with `factor` times its radius and its steps' length."""
        step_size = self.step_size and factor * self.step_size
        return self if factor == 1 else replace(self, threat=self.threat.scaled(factor), step_size=step_size)

    def maximise(self, loss_at: Callable[[Tensor], Tensor], x: Tensor, *, check: bool = True) -> Tensor:
        """The point near `x` that the steps reach on the way up any `loss_at`. See `ascend`."""
        x = self._as_inputs(x)
        if self.noise:
            if check:
                self.threat.check_inputs(x)  # before the clamp hides the fault
            x = x.add(self.threat.random_move(x), alpha=self.noise).clamp_(*self.threat.bounds)
        return ascend(loss_at, x, self._first_point(x), self.threat, [self.step_length] * self.steps, check=check)

    def _as_inputs(self, x: Tensor) -> Tensor:
        in_unit_range = x.dtype == torch.uint8 and self.threat.bounds[1] == 1
        return as_floats(x) if in_unit_range else at_least_float32(x.detach())

    def _first_point(self, x: Tensor) -> Tensor:
        if self.start == "uniform":
            return self.threat.random_point(x)
        if self.start == "gaussian":
            return self.threat.projection(x)(x + _GAUSSIAN_START_DEVIATION * torch.randn_like(x))
        return x

    def _distance_to_cover(self) -> float:
        return self.threat.eps / 2 if self.start == "uniform" else self.threat.eps


@dataclass(frozen=True)
class NFGSM(PGD):
    """Noise of two radii, then one step of a whole radius (de Jorge et al., 2022). It is for training only.

    Its examples lie up to three radii from the image. It costs a tenth of PGD-10.
    """

    steps: Natural = 1
    start: Start = "clean"
    noise: NonNegative = 2.0


class BoundAttack:
    """What `PGD.on` returns. It attacks the model in eval mode, at its current weights, and leaves it as it was."""

    def __init__(self, attack: PGD, model: nn.Module) -> None:
        self.attack = attack
        self.threat = attack.threat
        self.model = unwrap(model)
        self._attacker: Attacker | None = None

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        """Adversarial examples, shaped like `x`, without a graph."""
        x = self.attack._as_inputs(x)
        is_new = self._attacker is None or self._attacker.device != x.device
        if is_new or x.is_cpu:  # elsewhere, looking at a value makes the host wait
            self.threat.check_inputs(x)
        if self._attacker is None or is_new:
            with eval_mode(self.model), forked_randomness():
                replace(self.attack, steps=1, allow_short=True)(self.model, x[:2], y[:2])  # for its checks
            self._attacker = Attacker.for_hardware(self.model, x)
        x_adv = self._attacker(partial(self.attack, check=False), x, y, self.attack)
        return x_adv.contiguous() if x.is_contiguous() else x_adv  # the host may call `.view` on it
