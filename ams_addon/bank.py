"""When to snapshot the model, and the teachers that result."""

from typing import Any

import torch
from torch import Tensor, nn

from ams_addon.contract.errors import UserError
from ams_addon.contract.inputs import Inputs, call_model, first_tensor
from ams_addon.contract.logits import Selector
from ams_addon.contract.options import Count, checked
from ams_addon.isolation import uncompiled
from ams_addon.modules import unwrap
from ams_addon.runtime import memory, ranks
from ams_addon.runtime.graphs import GraphedTeachers
from ams_addon.storage.files import check_version
from ams_addon.teachers.copying import ModelFactory
from ams_addon.teachers.rota import Rota
from ams_addon.teachers.teacher import Runner, Teacher, TeacherSetup

STATE_VERSION = 1


class StageTeacherBank:
    """Keeps a frozen snapshot of `model` from the end of every stage of `interval` epochs.

    The bank is not a module, so `train()`, optimisers and `state_dict()` of the model never reach the teachers.

    Args:
        model: the student, plain or wrapped by `torch.compile`, DataParallel or DDP.
        interval: epochs in a stage.
        max_teachers: keep only this many, the newest.
        teachers_per_step: each call runs only this many, in turn.
        dtype: `torch.bfloat16` or `torch.float16` stores and runs teachers in half precision.
        offload: keep teachers on the CPU and bring them over one at a time.
        graph: on a GPU, replay the teachers' passes from CUDA graphs, once a replay has been seen to equal the pass.
        factory: builds a fresh model, for one that cannot be copied.
        select: the index, key or function that finds the logits in a tuple or dict output.
        runner: `runner(teacher, inputs)` calls a teacher, for a trainer that compiles that call.

    Example:
        bank = StageTeacherBank(model, interval=20)
        loss = base_loss + 0.5 * rlc_kd_loss(logits, bank(x_adv), y)  # every step
        bank.end_epoch()                                              # every epoch
    """

    @checked
    def __init__(
        self,
        model: nn.Module,
        interval: Count = 20,
        *,
        max_teachers: Count | None = None,
        teachers_per_step: Count | None = None,
        dtype: torch.dtype | None = None,
        offload: bool = False,
        graph: bool = True,
        factory: ModelFactory | None = None,
        select: Selector = None,
        runner: Runner = call_model,
    ) -> None:
        self.model = unwrap(model)
        self.interval = int(interval)
        self.max_teachers = max_teachers
        self.epoch = 0
        self._setup = TeacherSetup(self.model, dtype, offload, factory, select, runner)
        self._teachers: dict[int, Teacher] = {}
        self._rota = Rota(teachers_per_step)
        self._graphs = GraphedTeachers() if graph else None
        self._logits_shape: torch.Size | None = None
        self._teacher_bytes = self._snapshot().nbytes  # a model that cannot be copied fails here

    @property
    def teachers(self) -> dict[int, nn.Module]:
        """The frozen copies, by the epoch at whose end each was taken."""
        return {epoch: teacher.module for epoch, teacher in self._teachers.items()}

    def __len__(self) -> int:
        return len(self._teachers)

    def __call__(self, x: Inputs) -> Tensor:
        """The teachers' logits, [teachers, batch, classes], without gradient."""
        return uncompiled(self._stack_logits)(x)

    def seat_next_teachers(self) -> None:
        """For a step in a CUDA graph: before each, move those whose turn it is into the memory that calls read."""
        self._rota.seat(list(self._teachers.values()), self.epoch, lambda: Teacher(self._setup.on_device(), [self]))

    def end_epoch(self) -> None:
        """Count an epoch, and take a snapshot if it ends a stage. Call it on every rank."""
        epoch = self.epoch + 1
        if epoch % self.interval == 0:
            teacher = self._snapshot()
            ranks.broadcast_from_first(list(teacher.module.buffers()))  # each rank has its own BatchNorm statistics
            if not teacher.is_finite():
                raise FloatingPointError(f"The model holds NaN or inf after epoch {epoch}; it cannot teach.")
            self._keep_newest(self._teachers | {epoch: teacher})
        self.epoch = epoch

    def check_room(self, epochs: int) -> None:
        """Refuse now a bank that would outgrow its device within `epochs`."""
        count = min(epochs // self.interval, self.max_teachers or epochs)
        cure = "Lengthen the interval, or set max_teachers, dtype or offload."
        memory.check_fits(f"{count} teachers", count * self._teacher_bytes, self._setup.storage_device, cure)

    def state_dict(self) -> dict[str, Any]:
        """The teachers, the interval and the place within the stage. It loads with `weights_only=True`."""
        teachers = {epoch: module.state_dict() for epoch, module in self.teachers.items()}
        return {"version": STATE_VERSION, "interval": self.interval, "epoch": self.epoch, "teachers": teachers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over what `state_dict` returned. If that fails, the bank is as it was."""
        if "teachers" not in state:
            raise UserError("This is not what a bank's state_dict() returns: it has no teachers.")
        check_version(state.get("version"), STATE_VERSION, "The bank's state")
        teachers = {epoch: self._snapshot() for epoch in state["teachers"]}
        for epoch, teacher in teachers.items():
            teacher.module.load_state_dict(state["teachers"][epoch])
        self.interval = state["interval"]
        self.epoch = state["epoch"]
        self._keep_newest(teachers)

    def _snapshot(self) -> Teacher:
        return Teacher(self._setup, leave_out=[self])

    def _keep_newest(self, teachers: dict[int, Teacher]) -> None:
        kept = sorted(teachers)[-(self.max_teachers or len(teachers)) :]
        self._teachers = {epoch: teachers[epoch] for epoch in kept}

    def _stack_logits(self, x: Inputs) -> Tensor:
        if not self._teachers:
            if self._logits_shape is None:  # a trial snapshot, so that faults show now and not a stage later
                self._logits_shape = self._snapshot()(x).shape[1:]
            batch = first_tensor(x)
            return torch.empty(0, len(batch), *self._logits_shape, device=batch.device)
        everyone = list(self._teachers.values())
        on_duty = self._rota.on_duty(everyone, self.epoch)
        for teacher in on_duty:
            teacher.follow_student()
        if self._graphs and self._graphs.can_replay(x):
            logits = self._graphs(on_duty, everyone, first_tensor(x))
        else:
            logits = [teacher(x) for teacher in on_duty]
        if len({each.shape for each in logits}) > 1:
            raise UserError("The teachers' outputs differ in shape. If the head was replaced, start a new bank.")
        return torch.stack(logits)
