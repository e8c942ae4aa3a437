"""What an attacker may do: a norm, a radius and the bounds of valid inputs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ams_addon.contract.errors import UserError
from ams_addon.contract.options import parse_number

Bounds = tuple[float, float]
Radius = Any  # a number, text, or an array of numbers

UNIT_BOUNDS = (0.0, 1.0)
_NORMS = {"linf": "Linf", "inf": "Linf", "l∞": "Linf", "l2": "L2", "2": "L2"}
_ROUNDING = 1e-5


@dataclass(frozen=True, init=False)
class ThreatModel:
    """An ℓ∞ or ℓ2 ball of radius `eps`, in the units of the input, cut off at `bounds`.

    Args:
        norm: "Linf" or "L2".
        eps: a number, or text such as "8/255". Under ℓ∞ it may be an array that broadcasts over one sample: a radius
            for each feature, where 0 fixes it. The attribute `eps` is then the largest, and `radii` holds them all.
        bounds: the lowest and the highest valid input. None stands for no bounds.

    Example:
        threat = ThreatModel("Linf", "8/255")
    """

    norm: str
    eps: float
    bounds: Bounds
    radii: tuple[Any, ...] | None

    def __init__(self, norm: str = "Linf", eps: Radius = 8 / 255, bounds: Bounds | None = UNIT_BOUNDS) -> None:
        object.__setattr__(self, "norm", parse_norm(norm))
        radii = _parse_radii(eps, self.norm)
        object.__setattr__(self, "eps", parse_number(eps) if radii is None else float(radii.max()))
        object.__setattr__(self, "radii", None if radii is None else _nested_tuples(radii.tolist()))
        object.__setattr__(self, "_relative_radii", {})
        object.__setattr__(self, "bounds", _parse_bounds(bounds))
        low, high = self.bounds
        if not 0 <= self.eps < math.inf:
            raise UserError(f"The radius must be a finite number of at least 0, not {self.eps}.")
        if self.norm == "Linf" and (self.eps if radii is None else radii.min()) >= (high - low) / 2:
            raise UserError(
                f"An Linf radius of {self.eps:g} can turn any input in [{low:g}, {high:g}] into flat grey. "
                f"Did you mean {self.eps:g}/255?"
            )

    def __str__(self) -> str:
        return f"{self.norm} {format_radius(self.eps)}" + ("" if self.radii is None else " at most, by feature")

    @property
    def is_bounded(self) -> bool:
        """Whether any input is ruled out."""
        return self.bounds != (-math.inf, math.inf)

    @property
    def default_step(self) -> float:
        """The customary step: 2/255 at 8/255 (ℓ∞), and 15/255 at 128/255 (ℓ2)."""
        return self.eps / 4 if self.norm == "Linf" else self.eps * 15 / 128

    def check_inputs(self, x: Tensor) -> None:
        """Refuse inputs outside the bounds, which an attack would silently clamp, and a radius in the wrong unit."""
        if not x.numel():
            return
        if self.radii is not None:
            self._check_radii_fit(x)
        smallest, largest = (float(value) for value in x.detach().aminmax())
        low, high = self.bounds
        if math.isnan(smallest):
            raise UserError("The inputs hold NaN.")
        if smallest < low - _ROUNDING or largest > high + _ROUNDING:
            raise UserError(
                f"The inputs span [{smallest:.3g}, {largest:.3g}], outside [{low:g}, {high:g}]. "
                "Scale them into that range and normalise inside the model, or give their own range as bounds=."
            )
        if self.norm == "L2" and self.eps >= (high - low) / 2 * math.sqrt(x[0].numel()):
            raise UserError(f"An L2 radius of {self.eps:g} can erase any input. Did you mean {self.eps:g}/255?")

    def in_radii(self, step: Tensor) -> Tensor:
        """`step`, [batch, ...], shortened in each feature as much as that feature's radius is below `eps`."""
        if self.radii is None:
            return step
        by_device = vars(self)["_relative_radii"]
        if step.device not in by_device:
            with torch.inference_mode(mode=False):
                by_device[step.device] = torch.tensor(self.radii, device=step.device) / (self.eps or 1)
        return step * by_device[step.device]

    def size(self, delta: Tensor) -> Tensor:
        """Each sample's norm, [batch]."""
        order = math.inf if self.norm == "Linf" else 2
        return torch.linalg.vector_norm(delta.flatten(1), order, dim=1)

    def within_bounds(self, x: Tensor) -> Tensor:
        """Which samples lie inside the bounds, [batch], up to float32 rounding."""
        low, high = self.bounds
        return ((x >= low - _ROUNDING) & (x <= high + _ROUNDING)).flatten(1).all(1)

    def contains(self, x_adv: Tensor, x: Tensor) -> Tensor:
        """Which samples lie inside the ball and the bounds, [batch], up to float32 rounding."""
        scale = x.abs().flatten(1).amax(1).clamp(min=max(1.0, self.eps * 10))
        if self.radii is not None:
            inside = (x_adv - x).abs() <= self._reach(x) + 1e-6 * x.abs().clamp(min=self._reach(x))
            return inside.flatten(1).all(1) & self.within_bounds(x_adv)
        return (self.size(x_adv - x) <= self.eps + 1e-6 * scale) & self.within_bounds(x_adv)

    def projection(self, x: Tensor) -> Callable[[Tensor], Tensor]:
        """The function that brings a point back into the ball around `x`, and into the bounds."""
        if self.norm == "Linf":
            lowest = (x - self._reach(x)).clamp(*self.bounds)
            highest = (x + self._reach(x)).clamp(*self.bounds)
            return lambda point: point.clamp(lowest, highest)

        def shrink(point: Tensor) -> Tensor:
            delta = point.clamp(*self.bounds) - x  # first, so that none of the radius is spent outside the bounds
            length = per_sample(self.size(delta), like=x)
            factor = torch.where(length > self.eps, self.eps / length, 1.0)
            return x.addcmul(delta, factor).clamp(*self.bounds)

        return shrink

    def direction(self, gradient: Tensor) -> Tensor:
        """The unit step of steepest ascent, shaped like `gradient`. A NaN in the gradient counts as zero."""
        gradient = gradient.nan_to_num(0.0)
        if self.norm == "Linf":
            return self.in_radii(gradient.sign_())
        # Rescaling first keeps tiny gradients from underflowing when squared.
        gradient = (gradient / largest_per_sample(gradient)).nan_to_num(0.0)
        return gradient / per_sample(self.size(gradient), like=gradient).clamp(min=1.0)

    def random_move(self, x: Tensor) -> Tensor:
        """Shaped like `x`: uniform in the ℓ∞ ball; for ℓ2, a random direction at a uniform radius."""
        if self.norm == "Linf":
            return self.in_radii(torch.empty_like(x).uniform_(-self.eps, self.eps))
        noise = torch.randn_like(x)
        radius = torch.rand(len(x), device=x.device) * self.eps
        return noise * per_sample(radius / self.size(noise), like=x)

    def random_point(self, x: Tensor) -> Tensor:
        """`x` after a `random_move`, within the bounds."""
        return (x + self.random_move(x)).clamp(*self.bounds)

    def scaled(self, factor: float) -> "ThreatModel":
        """This threat model with `factor` times its radius."""
        return ThreatModel(self.norm, factor * np.array(self.radii or self.eps), self.bounds)

    def _reach(self, x: Tensor) -> Any:
        """How far each feature may move: a number, or a tensor that broadcasts over `x`."""
        return self.eps if self.radii is None else self.in_radii(x.new_full((), self.eps))

    def _check_radii_fit(self, x: Tensor) -> None:
        shape = np.shape(self.radii or ())
        sizes = zip(reversed(shape), reversed(x.shape[1:]), strict=False)
        if len(shape) >= x.ndim or any(own not in (1, given) for own, given in sizes):
            raise UserError(f"The radii are shaped {shape}, which does not fit samples shaped {tuple(x.shape[1:])}.")


def parse_norm(norm: object) -> str:
    """The name "Linf" or "L2", from any usual spelling."""
    spelling = str(norm).strip().lower().replace("_", "").replace("-", "")
    if spelling not in _NORMS:
        raise UserError(f"The norm must be 'Linf' or 'L2', not {norm!r}.")
    return _NORMS[spelling]


def format_radius(eps: float) -> str:
    """A radius as papers write it: "8/255" where it is a whole number of levels, and "0.031" elsewhere."""
    levels = eps * 255
    is_whole = abs(levels - round(levels)) < 1e-6 and 0 < levels < 255
    return f"{round(levels)}/255" if is_whole else f"{eps:g}"


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """One value per sample, [batch], shaped to broadcast over `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def largest_per_sample(values: Tensor) -> Tensor:
    """Each sample's largest magnitude, shaped to broadcast over `values`."""
    return values.abs().amax(tuple(range(1, values.ndim)), keepdim=True)


def _parse_bounds(bounds: Bounds | None) -> Bounds:
    if bounds is None:
        return -math.inf, math.inf
    values = [parse_number(value) for value in bounds] if hasattr(bounds, "__len__") else []
    if len(values) != 2 or not values[0] < values[1]:
        raise UserError(f"bounds must be (lowest, highest), or None for no bounds, not {bounds!r}.")
    return values[0], values[1]


def _parse_radii(eps: Radius, norm: str) -> np.ndarray | None:
    """None for a single radius."""
    values = eps.tolist() if hasattr(eps, "tolist") else eps
    if not isinstance(values, list | tuple):
        return None
    try:
        radii = np.array(values, np.float64)
    except (ValueError, TypeError):
        raise UserError(f"A radius for each feature must be an array of numbers, not {eps!r:.80}.") from None
    if norm != "Linf" or not radii.size or not (radii >= 0).all():
        raise UserError("A radius for each feature needs the norm Linf, and numbers of at least 0.")
    return radii


def _nested_tuples(values: Any) -> Any:
    return tuple(map(_nested_tuples, values)) if isinstance(values, list) else values
