"""Decides, call by call, whether to compute eagerly, to capture or to replay."""

import logging
from collections import Counter
from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from ams_addon.contract.errors import first_line
from ams_addon.runtime import ranks
from ams_addon.runtime.graphs.proof import Expectation
from ams_addon.runtime.graphs.recorder import CudaRecorder
from ams_addon.runtime.graphs.work import Capture, Inputs, Work

logger = logging.getLogger("ams")

# Eager calls before a capture. They compile, tune cuDNN and verify new teachers, and their results are used.
WARM_UP_CALLS = 3
_MOST_CAPTURES = 32


class GraphedFunction:
    """Runs work from a graph for each shape of input that recurs. After any failure it runs eagerly, with one line.

    It holds no reference to its caller, so its graphs are freed as soon as that is.

    Args:
        device: a CUDA device.
        name: what it runs, for that line.
        with_other_ranks: the work communicates, so every rank makes the same calls and they decide together.
    """

    def __init__(self, device: torch.device, name: str, *, with_other_ranks: bool = False) -> None:
        self._device = device
        self._name = name
        self._with_other_ranks = with_other_ranks
        self._recorder = CudaRecorder(device)
        self._signature: Hashable = None
        self._eager_calls: Counter[Hashable] = Counter()
        self._by_shape: dict[Hashable, Capture] = {}
        self.captures = 0
        self.failure: str | None = None

    def __call__(self, work: Work, inputs: Inputs, signature: Hashable = None) -> Any:
        """The last stage's output, which the next call may overwrite. A new `signature` makes it `forget`."""
        if signature != self._signature:
            self.forget()
            self._signature = signature
        shape = _shape_of(inputs)
        has_room = len(self._by_shape) < _MOST_CAPTURES
        with torch.cuda.device(self._device):
            if self.failure is None and has_room and shape not in self._by_shape:
                self._eager_calls[shape] += 1
                if self._eager_calls[shape] <= WARM_UP_CALLS:
                    return self._warm_up(work, inputs, is_last=self._eager_calls[shape] == WARM_UP_CALLS)[-1]
                self._capture(work, inputs, shape)
            return self._by_shape.get(shape, work)(inputs)[-1]

    def capture_now(self, work: Work, inputs: Inputs) -> Capture | None:
        """The proven capture, for work that may as well run several times; None if there is none."""
        for _ in range(WARM_UP_CALLS + 1):
            self(work, inputs)
        return self._by_shape.get(_shape_of(inputs))

    def forget(self) -> None:
        """Drop the graphs: the work has changed, or the memory that it reads has moved."""
        self._by_shape.clear()
        self._eager_calls.clear()
        self._recorder.start_afresh()

    def _warm_up(self, work: Work, inputs: Inputs, *, is_last: bool) -> list[Any]:
        if not is_last:
            return self._recorder.warm_up(partial(work, inputs))
        with self._recorder.obstacles() as obstacles:
            outputs = self._recorder.warm_up(partial(work, inputs))
        self._give_up_for(next(iter(obstacles), None))
        return outputs

    def _capture(self, work: Work, inputs: Inputs, shape: Hashable) -> None:
        expected = self._recorder.warm_up(partial(Expectation.of, work, inputs))
        if not all(self._of_every_rank(expected.is_finite())):
            return  # the next call tries again
        fault = None
        try:
            capture = Capture(work, inputs, self._recorder)
        except Exception as error:  # it has just run eagerly, so the fault is the capture's
            fault = first_line(error)
        self._give_up_for(fault)
        if self.failure is None:
            self._give_up_for(expected.fault_of(capture, work, inputs))
        if self.failure is None:
            self._by_shape[shape] = capture
            self.captures += 1

    def _give_up_for(self, fault: str | None) -> None:
        self.failure = next(filter(None, self._of_every_rank(fault)), None)
        if self.failure is not None:
            logger.warning("Running %s without a CUDA graph: %s", self._name, self.failure)
            self.forget()

    def _of_every_rank(self, value: Any) -> list[Any]:
        return ranks.gather_objects(value) if self._with_other_ranks else [value]


def _shape_of(inputs: Inputs) -> Hashable:
    leaves, structure = tree_flatten(inputs)
    return str(structure), *((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
