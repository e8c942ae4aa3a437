"""Sets a capture against the eager computation, and leaves no trace of having done so."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ams_addon.isolation import forked_randomness, preserved_values
from ams_addon.modules import tensors_in
from ams_addon.runtime.graphs.work import Capture, Inputs, Work

# Some kernels add in no fixed order, and an attack magnifies that. So a replay may be as far from an eager run as
# a few times the gap between two eager runs, and a small share of the gap to another batch.
_GAPS_BETWEEN_EAGER_RUNS = 3
_SHARE_OF_GAP_TO_ANOTHER_BATCH = 0.02


@dataclass(frozen=True)
class Expectation:
    """Each stage's tensors as one vector, from two eager runs on the same inputs and random numbers."""

    first: list[Tensor]
    second: list[Tensor]

    @classmethod
    def of(cls, work: Work, inputs: Inputs) -> "Expectation":
        """Run `work` twice."""
        return cls(_trial(work, work, inputs), _trial(work, work, inputs))

    def is_finite(self) -> bool:
        """An overflow, such as loss scaling risks, proves nothing."""
        return all(vector.isfinite().all() for vector in self.first + self.second)

    def fault_of(self, capture: Capture, work: Work, inputs: Inputs) -> str | None:
        """What is wrong with the capture's replays, on `inputs` and on another batch."""
        other_batch = _trial(capture, work, tree_map_only(Tensor, _rearranged, inputs))
        same_batch = _trial(capture, work, inputs)
        for first, second, other, replayed in zip(self.first, self.second, other_batch, same_batch, strict=True):
            if torch.equal(other, replayed):
                return "its replay gives the same result for another batch."
            allowed = _GAPS_BETWEEN_EAGER_RUNS * first.dist(second)
            allowed += _SHARE_OF_GAP_TO_ANOTHER_BATCH * first.dist(other.nan_to_num(0.0, 0.0, 0.0))
            if replayed.shape != first.shape or not first.dist(replayed) <= allowed:
                return "its replay differs from the eager computation."
        return None


def _trial(run: Callable[[Inputs], list[Any]], work: Work, inputs: Inputs) -> list[Tensor]:
    with forked_randomness(), preserved_values(work.state()):
        return [torch.cat([each.detach().flatten().float() for each in tensors_in(output)]) for output in run(inputs)]


def _rearranged(tensor: Tensor) -> Tensor:
    """Other inputs in the same range. Labels and indices stay."""
    return tensor.roll(1, 0).flip(-1) if tensor.is_floating_point() and tensor.ndim else tensor
