"""Replays teachers' passes in someone else's loop, where no graph of the whole step holds them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ams_addon.modules import first_float_tensor
from ams_addon.runtime.graphs.function import GraphedFunction
from ams_addon.runtime.graphs.work import Inputs, Work
from ams_addon.teachers.teacher import Teacher


class GraphedTeachers:
    """A graph for each teacher and shape of batch. They share their memory. A copy or a pickle starts with none."""

    def __init__(self) -> None:
        self._by_device: dict[torch.device, GraphedFunction] = {}

    @staticmethod
    def can_replay(x: Any) -> bool:
        """Whether `x` is one tensor on a GPU, outside any capture of the caller's."""
        return isinstance(x, Tensor) and x.is_cuda and not torch.cuda.is_current_stream_capturing()

    def __call__(self, on_duty: Sequence[Teacher], everyone: Sequence[Teacher], x: Tensor) -> list[Tensor]:
        """The logits of those `on_duty`. A change in `everyone`, or in where their weights lie, drops the graphs."""
        if x.device not in self._by_device:
            self._by_device = {x.device: GraphedFunction(x.device, "the teachers")}
        graphed = self._by_device[x.device]
        signature = tuple((teacher, first_float_tensor(teacher.module).data_ptr()) for teacher in everyone)
        autocast = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None
        with torch.inference_mode(mode=False), torch.no_grad():
            calls = ({"teacher": teacher, "x": x, "autocast": autocast} for teacher in on_duty)
            return [graphed(Work([_teach]), call, signature).clone() for call in calls]  # the next replay overwrites it

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


def _teach(inputs: Inputs) -> Tensor:
    return inputs["teacher"](inputs["x"])
