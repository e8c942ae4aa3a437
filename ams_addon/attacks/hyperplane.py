"""The shortest move onto a hyperplane that stays within [0, 1]. FAB (Croce and Hein, 2020) makes two at each step."""

import torch
from torch import Tensor

_MOST_STEPS = 50
_TOLERANCE = 1e-5


def move_to_hyperplane(points: Tensor, normals: Tensor, offsets: Tensor, *, norm: str) -> Tensor:
    """For each row, the shortest d with normal·(point + d) = offset; or the nearest corner, if there is no such d.

    Each feature moves at its own speed until it meets the bound. The distance covered is concave and piecewise linear
    in the time, so Newton's method finds the time in a few steps, where the usual solution sorts all the features.

    Args:
        points: [rows, features].
        normals: [rows, features].
        offsets: [rows].
        norm: "Linf" or "L2".
    """
    gap = (offsets - torch.linalg.vecdot(normals, points))[:, None]
    directions = normals.sign().mul_(gap.sign())
    rooms = directions.clamp(min=0).addcmul_(directions, points, value=-1)
    weights = normals.abs()
    speeds = weights if norm == "L2" else torch.ones_like(gap)
    rates = weights * speeds
    needed = gap.abs()
    time = torch.zeros_like(gap)
    moves = torch.zeros_like(points)
    for _ in range(_MOST_STEPS):
        missing = needed - torch.linalg.vecdot(weights, moves)[:, None]
        slope = torch.linalg.vecdot(rates, (rooms - moves).sign_())[:, None]  # of the features that still have room
        goes_on = (missing > _TOLERANCE * needed) & (slope > 0)
        if not goes_on.any():
            break
        time = torch.where(goes_on, time + missing / slope, time).nan_to_num()
        moves = torch.minimum(time * speeds, rooms)
    return moves.mul_(directions)
