"""Projected gradient ascent on the input."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from ams_addon.attacks.threat import ThreatModel, largest_per_sample

Start = Literal["uniform", "gaussian", "clean"]
Classifier = Callable[[Tensor], Tensor]


def ascend(
    loss_at: Callable[[Tensor], Tensor], x: Tensor, start: Tensor, threat: ThreatModel, step_sizes: Iterable[float]
) -> Tensor:
    """Climb `loss_at` from `start`, staying within `threat` of `x`. Only the input's gradient is computed."""
    x_adv, project = start.detach(), threat.projection(x)
    for step, step_size in enumerate(step_sizes):
        with torch.enable_grad():
            point = x_adv.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(loss_at(point).sum(), point)
        if step == 0:  # in half precision the KL's gradient can vanish so near x; moving outward gets it going
            gradient = torch.where(largest_per_sample(gradient) > 0, gradient, x_adv - x)
        x_adv = project(x_adv.add(threat.direction(gradient), alpha=step_size))
    return x_adv


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels, reduction="none")


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The best wrong logit minus the true one: positive where the sample is misclassified."""
    true = logits.gather(1, labels[:, None])
    return logits.scatter(1, labels[:, None], -torch.inf).amax(1) - true[:, 0]


def carlini_wagner(logits: Tensor, labels: Tensor) -> Tensor:
    """The margin, flat once it passes the customary confidence of 50."""
    return margin(logits, labels).clamp(max=50.0)


@dataclass(frozen=True)
class PGD:
    """PGD with `steps` steps. The perturbation is float32 whatever precision the model computes in.

    Args:
        threat: the norm, radius and bounds.
        steps: the number of gradient steps.
        step_size: by default the threat model's customary step.
        start: "uniform" in the ball, "gaussian" (0.001·noise, as in TRADES) or "clean".
    """

    threat: ThreatModel = field(default_factory=ThreatModel)
    steps: int = 10
    step_size: float | None = None
    start: Start = "uniform"

    def __post_init__(self) -> None:
        if self.steps < 0 or (self.step_size is not None and not self.step_size > 0):
            raise ValueError(f"PGD needs steps >= 0 and a positive step size, not {self.steps} and {self.step_size}.")

    def __call__(
        self, model: Classifier, x: Tensor, labels: Tensor, loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy
    ) -> Tensor:
        """Attack `model`, in whatever mode it is in."""
        return self.maximise(lambda point: loss(model(point).float(), labels), x)

    def maximise(self, loss_at: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        x = start = x.detach().to(torch.promote_types(x.dtype, torch.float32))
        if self.start == "uniform":
            start = self.threat.random_point(x)
        elif self.start == "gaussian":
            start = self.threat.projection(x)(x + 0.001 * torch.randn_like(x))
        return ascend(loss_at, x, start, self.threat, [self.step_size or self.threat.default_step] * self.steps)
