"""When to snapshot the model, and the frozen teachers that result."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ams_addon import snapshot
from ams_addon.isolation import uncompiled
from ams_addon.outputs import Selector, select_logits

STATE_VERSION = 1


def _call(teacher: nn.Module, x: Tensor) -> Any:
    return teacher(x)


class StageTeacherBank:
    """Keeps a frozen snapshot of `model` from the end of every stage of `interval` epochs.

    The bank is not a module, so `train()`, optimisers and `state_dict()` of the model never reach the teachers.

    Args:
        model: the student, plain or wrapped by `torch.compile`, DataParallel or DDP.
        interval: epochs in a stage.
        max_teachers: keep only this many, the newest.
        dtype: `torch.bfloat16` or `torch.float16` stores and runs teachers in half precision.
        offload: keep teachers on the CPU and bring them over one at a time.
        factory: builds a fresh model, for one that cannot be copied.
        select: the index, key or function that finds the logits in a tuple or dict output.
    """

    def __init__(
        self,
        model: nn.Module,
        interval: int = 20,
        *,
        max_teachers: int | None = None,
        dtype: torch.dtype | None = None,
        offload: bool = False,
        factory: Callable[[], nn.Module] | None = None,
        select: Selector = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
        for name, count in (("interval", interval), ("max_teachers", 1 if max_teachers is None else max_teachers)):
            if not hasattr(count, "__index__") or count < 1:
                raise ValueError(f"{name} must be a whole number of at least 1, not {count!r}.")
        if dtype not in (None, torch.bfloat16, torch.float16):
            raise ValueError(f"dtype must be None, torch.bfloat16 or torch.float16, not {dtype!r}.")
        self.model, self.interval, self.max_teachers = snapshot.unwrap(model), int(interval), max_teachers
        self.dtype, self.offload, self.factory, self.select = dtype, offload, factory, select
        self.epoch = 0
        self.teachers: dict[int, nn.Module] = {}  # by the epoch at whose end each was taken
        self.call: Callable[[nn.Module, Tensor], Any] = _call  # a trainer may compile this
        self._proven: set[int] = set()
        self._observer_hooks: set[int] | None = None
        self._output_shape: torch.Size | None = None
        self._teacher_bytes = sum(parameter.nbytes for parameter in self._copy().parameters())

    def __len__(self) -> int:
        return len(self.teachers)

    def __call__(self, x: Tensor) -> Tensor:
        """The teachers' logits, [teachers, batch, classes], without gradient."""
        return uncompiled(self._teach)(x)

    def end_epoch(self) -> None:
        """Count an epoch, and take a snapshot if it ends a stage. Call it on every rank."""
        if (self.epoch + 1) % self.interval == 0:
            teacher = self._copy(synchronise=True)
            # Attention masks hold -inf on purpose, so buffers are checked only for NaN.
            finite = all(parameter.isfinite().all() for parameter in teacher.parameters())
            if not finite or any(buffer.isnan().any() for buffer in teacher.buffers()):
                raise FloatingPointError(f"The model holds NaN or inf after epoch {self.epoch + 1}; it cannot teach.")
            self._keep({**self.teachers, self.epoch + 1: teacher})
        self.epoch += 1

    def check_room(self, epochs: int) -> None:
        """Refuse now a bank that would outgrow its device within `epochs`."""
        count = min(epochs // self.interval, self.max_teachers or epochs)
        room = snapshot.total_memory(torch.device("cpu") if self.offload else self._student_tensor().device)
        if count * self._teacher_bytes > room:
            raise MemoryError(
                f"{count} teachers need {count * self._teacher_bytes / 2**30:.1f} GiB, and there are "
                f"{room / 2**30:.1f}. Lengthen the interval, or set max_teachers, dtype or offload."
            )

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values only, so it loads with `weights_only=True`."""
        teachers = {epoch: teacher.state_dict() for epoch, teacher in self.teachers.items()}
        return {"version": STATE_VERSION, "interval": self.interval, "epoch": self.epoch, "teachers": teachers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over a saved bank's teachers, interval and place within the stage."""
        if state.get("version") != STATE_VERSION or "teachers" not in state:
            raise ValueError(
                f"Not a bank state of format version {STATE_VERSION} (found version {state.get('version')}). "
                "If a newer ams-addon wrote it, upgrade."
            )
        teachers = {epoch: self._copy() for epoch in state["teachers"]}
        for epoch, teacher in teachers.items():
            teacher.load_state_dict(state["teachers"][epoch])
        self.interval, self.epoch = state["interval"], state["epoch"]
        self._keep(teachers)
        self._proven.clear()

    def _keep(self, teachers: dict[int, nn.Module]) -> None:
        self.teachers = dict(sorted(teachers.items())[-(self.max_teachers or len(teachers)) :])

    def _student_tensor(self) -> Tensor:
        tensors = itertools.chain(self.model.parameters(), self.model.buffers())
        return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.empty(0))

    def _copy(self, synchronise: bool = False) -> nn.Module:
        teacher = snapshot.frozen_copy(self.model, self.factory, leave_out=[self]).to(self._student_tensor().device)
        if synchronise and dist.is_available() and dist.is_initialized():
            for buffer in teacher.buffers():  # each rank has its own BatchNorm statistics
                dist.broadcast(buffer, src=0)
        if self.dtype is not None:
            snapshot.halve(teacher, self.dtype)
        return teacher.cpu() if self.offload else teacher

    def _teach(self, x: Tensor) -> Tensor:
        with torch.inference_mode(False), torch.no_grad(), snapshot.outside_parametrize_cache():
            if self._output_shape is None and not self.teachers:
                self._prove(self._copy(), x)  # a rehearsal, so that faults show now and not a stage later
            for epoch in sorted(self.teachers.keys() - self._proven):
                self._prove(self.teachers[epoch], x)
                self._proven.add(epoch)
            outputs = [self._run(teacher, x, self.call) for teacher in self.teachers.values()]
            if len({output.shape for output in outputs}) > 1:
                raise ValueError("The teachers' outputs differ in shape. If the head was replaced, start a new bank.")
            if not outputs:
                return torch.empty(0, len(x), *(self._output_shape or ()), device=x.device)
            return torch.stack(outputs)

    def _prove(self, teacher: nn.Module, x: Tensor) -> None:
        def run(batch: Tensor) -> Tensor:
            return self._run(teacher, batch, _call)

        self._drop_observers(teacher)
        if self.dtype is not None:
            snapshot.lay_out(teacher, torch.channels_last)
        try:
            output = snapshot.prove_frozen(run, self.model, x)
        except RuntimeError:  # channels-last breaks a forward that calls `.view` on feature maps
            snapshot.lay_out(teacher, torch.contiguous_format)
            output = snapshot.prove_frozen(run, self.model, x)
        self._output_shape = output.shape[1:]
        if self._observer_hooks is None:
            self._observer_hooks = snapshot.find_observer_hooks(teacher, lambda: run(x))
            self._drop_observers(teacher)

    def _drop_observers(self, teacher: nn.Module) -> None:
        for module, key in itertools.product(teacher.modules(), self._observer_hooks or ()):
            module._forward_hooks.pop(key, None)

    def _run(self, teacher: nn.Module, x: Tensor, call: Callable[[nn.Module, Tensor], Any]) -> Tensor:
        student, kind = self._student_tensor(), x.device.type
        own = next(teacher.parameters(), student)
        if self.dtype is None and own.dtype != student.dtype:
            teacher.to(student.dtype)
        if own.device != student.device and not self.offload:
            teacher.to(student.device)
        # Without a dtype of their own, teachers follow the caller's autocast. Its cache would outlive their weights.
        with torch.autocast(kind, self.dtype, bool(self.dtype) or torch.is_autocast_enabled(kind), cache_enabled=False):
            if self.offload:
                named = itertools.chain(teacher.named_parameters(), teacher.named_buffers())
                output = torch.func.functional_call(teacher, {k: v.to(student.device) for k, v in named}, (x,))
            else:
                output = call(teacher, x)
        logits = select_logits(output, self.select)
        return logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True)  # the model may reuse its buffer
