"""A frozen snapshot of the student, and how it is made and run."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ams_addon.contract.errors import UserError
from ams_addon.contract.inputs import Inputs, call_model
from ams_addon.contract.logits import Selector, at_least_float32, select_logits
from ams_addon.isolation import set_mode
from ams_addon.modules import cast_matrix_weights, copy_tensors, first_float_tensor, set_memory_format, tensors_of
from ams_addon.teachers.copying import ModelFactory, frozen_copy
from ams_addon.teachers.verifying import find_observer_hooks, verify_independent

Runner = Callable[[nn.Module, Any], Any]


@dataclass
class TeacherSetup:
    """What all teachers of one student share. `StageTeacherBank` describes the options."""

    student: nn.Module
    dtype: torch.dtype | None = None
    offload: bool = False
    factory: ModelFactory | None = None
    select: Selector = None
    runner: Runner = call_model
    observer_hooks: set[int] | None = field(default=None, init=False)  # found on the first teacher that runs

    def __post_init__(self) -> None:
        if self.dtype not in (None, torch.bfloat16, torch.float16):
            raise UserError(f"dtype must be None, torch.bfloat16 or torch.float16, not {self.dtype!r}.")

    @property
    def storage_device(self) -> torch.device:
        """Where teachers are kept between calls."""
        return torch.device("cpu") if self.offload else first_float_tensor(self.student).device

    def on_device(self) -> "TeacherSetup":
        """The same, for a teacher that is never offloaded."""
        return replace(self, offload=False)


class Teacher:
    """Owns one frozen copy of the student, as it is now, in `module`. Its first call verifies the copy.

    Args:
        setup: the student, and how to store and run its teachers.
        leave_out: objects that the student refers to, and that the copy should hold as None.
    """

    def __init__(self, setup: TeacherSetup, leave_out: Iterable[object] = ()) -> None:
        self._setup = setup
        self._verified = False
        self._weights_change = False
        self.module = frozen_copy(setup.student, setup.factory, leave_out)
        if setup.dtype is not None:
            cast_matrix_weights(self.module, setup.dtype)
        self.module.to(setup.storage_device)
        self._pin_if_offloaded()

    def __call__(self, inputs: Inputs) -> Tensor:
        """The teacher's logits, [batch, classes], in at least float32 and without gradient."""
        with torch.inference_mode(mode=False), torch.no_grad(), _outside_parametrize_cache():
            if self._weights_change:  # the model may cache what it derives from them
                set_mode(self.module, training=False)
            if not self._verified:
                self._verify(inputs)
            return self._logits(inputs, self._setup.runner)

    @property
    def nbytes(self) -> int:
        """The size of its parameters."""
        return sum(parameter.nbytes for parameter in self.module.parameters())

    def is_finite(self) -> bool:
        """Whether it is free of NaN and inf. Buffers may hold inf: attention masks do on purpose."""
        finite_weights = all(parameter.isfinite().all() for parameter in self.module.parameters())
        return finite_weights and not any(buffer.isnan().any() for buffer in self.module.buffers())

    def take_weights_of(self, other: "Teacher") -> None:
        """Become `other`, a teacher of the same student, in place and without waiting for the device."""
        copy_tensors(tensors_of(self.module), tensors_of(other.module), non_blocking=True)
        self._weights_change = True

    @torch.inference_mode(mode=False)
    def follow_student(self) -> None:
        """Move and cast it as the student has been since the snapshot."""
        student = first_float_tensor(self._setup.student)
        own = next(itertools.chain(self.module.parameters(), self.module.buffers()), student)
        if self._setup.dtype is None and own.is_floating_point() and own.dtype != student.dtype:
            self.module.to(student.dtype)
        if own.device != self._setup.storage_device:
            self.module.to(self._setup.storage_device)

    def _pin_if_offloaded(self) -> None:
        """A GPU reads pinned memory while the host goes on."""
        if self._setup.offload and first_float_tensor(self._setup.student).is_cuda:
            for tensor in tensors_of(self.module):
                tensor.data = tensor.data.pin_memory()

    def _verify(self, inputs: Inputs) -> None:
        def run(batch: Inputs) -> Tensor:
            return self._logits(batch, call_model)

        setup = self._setup
        self._drop_observer_hooks()
        if setup.dtype is not None:
            set_memory_format(self.module, torch.channels_last)
        try:
            verify_independent(run, setup.student, inputs)
        except RuntimeError:  # channels-last breaks a forward that calls `.view` on feature maps
            set_memory_format(self.module, torch.contiguous_format)
            verify_independent(run, setup.student, inputs)
        if setup.observer_hooks is None:
            setup.observer_hooks = find_observer_hooks(self.module, lambda: run(inputs))
            self._drop_observer_hooks()
        self._pin_if_offloaded()  # a change of layout has moved the weights
        self._verified = True

    def _drop_observer_hooks(self) -> None:
        for module, key in itertools.product(self.module.modules(), self._setup.observer_hooks or ()):
            module._forward_hooks.pop(key, None)

    def _logits(self, inputs: Inputs, runner: Runner) -> Tensor:
        setup = self._setup
        device = first_float_tensor(setup.student).device
        # Without a dtype of their own, teachers follow the caller's autocast. Its cache would outlive their weights.
        mixed = setup.dtype is not None or torch.is_autocast_enabled(device.type)
        with torch.autocast(device.type, setup.dtype, enabled=mixed, cache_enabled=False):
            output = self._run_offloaded(inputs, device) if setup.offload else runner(self.module, inputs)
        logits = at_least_float32(select_logits(output, setup.select))
        return logits.clone()  # the model may reuse its output's memory

    def _run_offloaded(self, inputs: Inputs, device: torch.device) -> Any:
        named = itertools.chain(self.module.named_parameters(), self.module.named_buffers())
        weights = {name: tensor.to(device, non_blocking=True) for name, tensor in named}

        def forward(*args: Any, **kwargs: Any) -> Any:
            return torch.func.functional_call(self.module, weights, args, kwargs)

        return call_model(forward, inputs)


@contextmanager
def _outside_parametrize_cache() -> Iterator[None]:
    """Inside `parametrize.cached()`, a copy reads and writes the original's cache entries."""
    enabled = parametrize._cache_enabled
    parametrize._cache_enabled = 0
    try:
        yield
    finally:
        parametrize._cache_enabled = enabled
