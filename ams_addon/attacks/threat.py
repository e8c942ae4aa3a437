"""What an attacker may do: a norm, a radius and the bounds of valid inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_NORMS = {"linf": "Linf", "inf": "Linf", "l∞": "Linf", "l2": "L2", "2": "L2"}
_ROUNDING = 1e-5


def parse_norm(norm: object) -> str:
    key = str(norm).strip().lower().replace("_", "").replace("-", "")
    if key not in _NORMS:
        raise ValueError(f"The norm must be 'Linf' or 'L2', not {norm!r}.")
    return _NORMS[key]


def parse_number(value: float | str) -> float:
    """A number as people type it: 0.031, "1e-3" or "8/255"."""
    numerator, slash, denominator = str(value).partition("/")
    try:
        return float(numerator) / float(denominator) if slash else float(value)
    except (ValueError, TypeError, ZeroDivisionError, OverflowError):
        raise ValueError(f"{value!r} is not a number or a fraction such as 8/255.") from None


def format_radius(eps: float) -> str:
    steps = eps * 255
    return f"{round(steps)}/255" if abs(steps - round(steps)) < 1e-6 and 0 < steps < 255 else f"{eps:g}"


def _per_sample(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (like.ndim - 1))


def largest_per_sample(values: Tensor) -> Tensor:
    return values.abs().amax(tuple(range(1, values.ndim)), keepdim=True)


@dataclass(frozen=True, init=False)
class ThreatModel:
    """An ℓ∞ or ℓ2 ball of radius `eps`, in the units of the input, cut off at `bounds`."""

    norm: str
    eps: float
    bounds: tuple[float, float]

    def __init__(self, norm: str = "Linf", eps: float | str = 8 / 255, bounds: tuple[float, float] = (0.0, 1.0)):
        norm, eps = parse_norm(norm), parse_number(eps)
        if not 0 <= eps < math.inf:
            raise ValueError(f"The radius must be a finite number of at least 0, not {eps}.")
        if norm == "Linf" and eps >= (bounds[1] - bounds[0]) / 2:
            raise ValueError(
                f"An Linf radius of {eps:g} can turn any input in [{bounds[0]:g}, {bounds[1]:g}] into flat grey. "
                f"Did you mean {eps:g}/255?"
            )
        for name, value in (("norm", norm), ("eps", eps), ("bounds", bounds)):
            object.__setattr__(self, name, value)

    @property
    def default_step(self) -> float:
        """The customary step: 2/255 at 8/255 (ℓ∞), and 15/255 at 128/255 (ℓ2)."""
        return self.eps / 4 if self.norm == "Linf" else self.eps * 15 / 128

    def check_inputs(self, x: Tensor) -> None:
        """Refuse inputs outside the bounds, which an attack would silently clamp, and a radius in the wrong unit."""
        low, high = (float(value) for value in x.aminmax())
        if math.isnan(low):
            raise ValueError("The inputs hold NaN.")
        if low < self.bounds[0] - _ROUNDING or high > self.bounds[1] + _ROUNDING:
            raise ValueError(
                f"The inputs span [{low:.3g}, {high:.3g}], outside [{self.bounds[0]:g}, {self.bounds[1]:g}]. "
                "Scale them into that range, and normalise inside the model."
            )
        if self.norm == "L2" and self.eps >= (self.bounds[1] - self.bounds[0]) / 2 * math.sqrt(x[0].numel()):
            raise ValueError(f"An L2 radius of {self.eps:g} can erase any input. Did you mean {self.eps:g}/255?")

    def size(self, delta: Tensor) -> Tensor:
        """Each sample's norm, [batch]."""
        order = math.inf if self.norm == "Linf" else 2
        return torch.linalg.vector_norm(delta.reshape(len(delta), -1), order, dim=1)

    def contains(self, x_adv: Tensor, x: Tensor) -> Tensor:
        """Which samples lie inside the ball and the bounds, up to float32 rounding."""
        slack = 1e-6 * max(1.0, self.eps * 10)
        in_bounds = (x_adv >= self.bounds[0] - _ROUNDING) & (x_adv <= self.bounds[1] + _ROUNDING)
        return (self.size(x_adv - x) <= self.eps + slack) & in_bounds.reshape(len(x), -1).all(1)

    def projection(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """The function that brings a point back into the ball around `x`, and into the bounds."""
        if self.norm == "Linf":
            low, high = (x - self.eps).clamp(*self.bounds), (x + self.eps).clamp(*self.bounds)
            return lambda point: point.clamp(low, high)

        def shrink(point: Tensor) -> Tensor:
            delta = point.clamp(*self.bounds) - x  # first, so that none of the radius is spent outside the bounds
            length = _per_sample(self.size(delta), x)
            return x.addcmul(delta, torch.where(length > self.eps, self.eps / length, 1.0)).clamp(*self.bounds)

        return shrink

    def direction(self, gradient: Tensor) -> Tensor:
        """The unit step of steepest ascent. A NaN in the gradient counts as zero."""
        gradient = gradient.nan_to_num(0.0)
        if self.norm == "Linf":
            return gradient.sign_()
        # Rescaling first keeps tiny gradients from underflowing when squared.
        gradient = (gradient / largest_per_sample(gradient)).nan_to_num(0.0)
        return gradient / _per_sample(self.size(gradient), gradient).clamp(min=1.0)

    def random_point(self, x: Tensor) -> Tensor:
        """Uniform in the ℓ∞ ball; for ℓ2, a random direction at a uniform radius."""
        if self.norm == "Linf":
            delta = torch.empty_like(x).uniform_(-self.eps, self.eps)
        else:
            noise = torch.randn_like(x)
            delta = noise * _per_sample(torch.rand(len(x), device=x.device) * self.eps / self.size(noise), x)
        return (x + delta).clamp(*self.bounds)
