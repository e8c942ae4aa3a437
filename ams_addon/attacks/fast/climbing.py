"""One run of gradient steps that remembers the best point on its way."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ams_addon.attacks.losses import logit_of, margin, wrong_logits
from ams_addon.attacks.pgd import input_gradient
from ams_addon.attacks.threat import ThreatModel, largest_per_sample, per_sample
from ams_addon.contract.logits import Classifier
from ams_addon.isolation import autograd_enabled


@dataclass
class Summit:
    """The point with the highest margin, that margin, and each class's highest logit above the true one."""

    points: Tensor
    margins: Tensor
    by_class: Tensor


@dataclass(frozen=True)
class Climb:
    """Steps that shrink on a cosine.

    Args:
        steps: their number.
        first_step: in radii; twice that under ℓ2, where a step spreads over all features.
        momentum: the share of the last direction that is kept.
        jitter: each gradient is taken this many step lengths away, at random. With momentum that averages out a rough
            loss, whose gradient at one point misleads.
    """

    steps: int
    first_step: float = 1.0
    momentum: float = 0.0
    jitter: float = 0.0

    def run(
        self, model: Classifier, x: Tensor, y: Tensor, start: Tensor, threat: ThreatModel, targets: Tensor | None = None
    ) -> Summit:
        """Climb from `start` towards `targets`, or else towards all wrong classes as cross-entropy would."""
        project = threat.projection(x)
        summit = Summit(start, torch.full((len(x),), -torch.inf, device=x.device), x.new_full((), -torch.inf))

        def loss_at(point: Tensor) -> Tensor:
            logits = model(point)
            _note(summit, point.detach(), logits.detach(), y)
            # Unlike cross-entropy, this has a gradient however confident the model is.
            wrong = wrong_logits(logits, y).logsumexp(1) if targets is None else logit_of(logits, targets)
            return wrong - logit_of(logits, y)

        point = start
        heading = torch.zeros_like(x)
        for length in self._lengths(threat):
            probed = project(point.add(_noise(threat, x), alpha=self.jitter * length)) if self.jitter else point
            with autograd_enabled():
                gradient = input_gradient(loss_at, probed)
            if self.momentum:
                heading = _unit_length(gradient).add_(heading, alpha=self.momentum)
                gradient = heading
            point = project(point.add(threat.direction(gradient), alpha=length))
        with torch.no_grad():
            loss_at(point)
        return summit

    def _lengths(self, threat: ThreatModel) -> list[float]:
        first = self.first_step * threat.eps * (2 if threat.norm == "L2" else 1)
        return [first * (1 + math.cos(math.pi * step / self.steps)) / 2 for step in range(self.steps)]


def _note(summit: Summit, points: Tensor, logits: Tensor, y: Tensor) -> None:
    margins = margin(logits, y)
    summit.points = torch.where(per_sample(margins > summit.margins, like=points), points, summit.points)
    summit.margins = summit.margins.fmax(margins)
    summit.by_class = summit.by_class.fmax(logits - logit_of(logits, y)[:, None])


def _noise(threat: ThreatModel, x: Tensor) -> Tensor:
    """Gaussian, and about as long as a unit step. The images share it, since drawing is slow."""
    noise = threat.in_radii(torch.randn_like(x[:1]))
    return noise if threat.norm == "Linf" else noise / math.sqrt(x[0].numel())


def _unit_length(gradient: Tensor) -> Tensor:
    gradient = (gradient / largest_per_sample(gradient)).nan_to_num_(0.0)  # tiny values would underflow when squared
    return gradient / per_sample(gradient.flatten(1).norm(dim=1), like=gradient).clamp(min=1.0)
