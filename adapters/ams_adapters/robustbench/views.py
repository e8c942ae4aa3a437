"""Any inputs, bounds and radii as AutoAttack takes them: images in [0, 1], under one radius."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from ams_addon.attacks import ThreatModel
from ams_addon.attacks.threat import UNIT_BOUNDS

_SMALLEST_CANVAS = 8
_GREY = 0.5
_RADIUS_OF_MOVES = 0.25  # too short to flip a bit of a row's number


@dataclass(frozen=True)
class View:
    """The `points` to attack within `eps`, and the function from any batch of such points to the model's inputs."""

    points: Tensor
    eps: float
    decode: Callable[[Tensor], Tensor]


def suits_square(shape: tuple[int, ...]) -> bool:
    """Whether Square Attack can take samples of this shape."""
    return len(shape) == 3 and shape[1] == shape[2] >= _SMALLEST_CANVAS


def view_for(threat: ThreatModel, x: Tensor, *, square: bool) -> View:
    """The view of `x`. With `square`, its points are square images."""
    view = _in_unit_range(threat, x) if threat.radii is None else _as_moves(threat, x)
    shape = view.points.shape[1:]
    if square and not suits_square(shape):
        return _on_a_canvas(view)
    if len(shape) != 3:  # AutoAttack would take three axes for one image
        return View(
            view.points.view(len(x), 1, 1, -1), view.eps, lambda points: view.decode(points.reshape(-1, *shape))
        )
    return view


def _in_unit_range(threat: ThreatModel, x: Tensor) -> View:
    if threat.bounds == UNIT_BOUNDS:
        return View(x.contiguous(), threat.eps, lambda points: points)
    # Where there is no bound, one lies so far out that the attack never feels it.
    low, high = threat.bounds
    low = low if math.isfinite(low) else x.min().item() - 2 * threat.eps
    span = (high if math.isfinite(high) else x.max().item() + 2 * threat.eps) - low
    return View(((x - low) / span).contiguous(), threat.eps / span, lambda points: points * span + low)


def _as_moves(threat: ThreatModel, x: Tensor) -> View:
    """A point is a move in units of each feature's radius, followed by the number of its row of `x` in binary."""
    features = x[0].numel()
    place_values = 2 ** torch.arange(len(x).bit_length(), device=x.device)
    bits = torch.arange(len(x), device=x.device)[:, None] // place_values % 2

    def decode(points: Tensor) -> Tensor:
        rows = ((points[:, features:] > _GREY) * place_values).sum(1).clamp(max=len(x) - 1)
        moves = (points[:, :features] - _GREY).reshape(-1, *x.shape[1:]) * threat.eps / _RADIUS_OF_MOVES
        return (x[rows] + threat.in_radii(moves)).clamp(*threat.bounds)

    return View(torch.cat([x.new_full((len(x), features), _GREY), bits.to(x)], dim=1), _RADIUS_OF_MOVES, decode)


def _on_a_canvas(view: View) -> View:
    shape = view.points.shape[1:]
    if len(shape) == 3:
        _, height, width = shape
        side = max(height, width, _SMALLEST_CANVAS)
        canvas = F.pad(view.points, (0, side - width, 0, side - height), value=_GREY)
        return View(canvas, view.eps, lambda points: view.decode(points[:, :, :height, :width].contiguous()))
    count = shape.numel()
    side = max(math.isqrt(count - 1) + 1, _SMALLEST_CANVAS)
    canvas = F.pad(view.points.flatten(1), (0, side**2 - count), value=_GREY).view(-1, 1, side, side)
    return View(canvas, view.eps, lambda points: view.decode(points.flatten(1)[:, :count].reshape(-1, *shape)))
