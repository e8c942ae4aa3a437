"""A computation that may be replayed, and its recording."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ams_addon.modules import tensors_in
from ams_addon.runtime.graphs.recorder import CudaRecorder

Inputs = dict[str, Any]  # tensors, plain values, and dicts of them


@dataclass(frozen=True)
class Work:
    """A computation with fixed shapes that reads no tensor's value.

    Args:
        stages: each takes the inputs, and then the outputs of the earlier stages. Each becomes a graph.
        state: returns the tensors that the stages may change in place.
    """

    stages: Sequence[Callable[..., Any]]
    state: Callable[[], Iterable[Tensor]] = tuple

    def __call__(self, inputs: Inputs) -> list[Any]:
        """Each stage's output, computed eagerly."""
        outputs: list[Any] = []
        for stage in self.stages:
            outputs.append(stage(inputs, *outputs))
        return outputs


class Capture:
    """`work`, recorded for inputs of these shapes. Its replays read `inputs` and overwrite `outputs`."""

    def __init__(self, work: Work, inputs: Inputs, recorder: CudaRecorder) -> None:
        self.inputs: Inputs = tree_map_only(Tensor, torch.clone, inputs)
        self.outputs: list[Any] = []
        self.replays: list[Callable[[], None]] = []
        for stage in work.stages:
            output, replay = recorder.capture(partial(stage, self.inputs, *self.outputs))
            self.outputs.append(output)
            self.replays.append(replay)

    def __call__(self, inputs: Inputs) -> list[Any]:
        """Each stage's output, replayed."""
        for static, fresh in zip(tensors_in(self.inputs), tensors_in(inputs), strict=True):
            static.copy_(fresh)
        for replay in self.replays:
            replay()
        return self.outputs
