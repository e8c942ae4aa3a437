"""Learning-rate schedules: ours, stated in fractions of the run so that they scale with its length, and torch's."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from torch.optim import Optimizer, lr_scheduler

from ams_addon.contract.errors import UserError
from ams_addon.contract.options import Fraction, FractionOfRun, check_fields
from ams_addon.storage.provenance import describe
from ams_addon.training.log import LogLine

ScheduleUnit = Literal["epoch", "step"]

# What a torch scheduler's state holds besides its settings.
_PROGRESS = {"last_epoch", "T_cur", "T_i", "best", "num_bad_epochs", "cooldown_counter"}


@dataclass(frozen=True)
class Schedule:
    """A factor on the optimiser's learning rate.

    Args:
        kind: "steps" divides by ten at each milestone; "cosine" and "linear" fall to `floor`; "onecycle" rises over
            `warmup`, falls to almost nothing, and moves SGD's momentum 0.95 → 0.85 → 0.95.
        milestones: fractions of the run after which "steps" cuts.
        warmup: the fraction of the run spent rising: linearly from `warmup_from`, except under "onecycle".
        warmup_from: the factor at the first step.
        floor: the factor at which "cosine" and "linear" end.
        per_step: move every step instead of every epoch.
    """

    kind: Literal["steps", "cosine", "linear", "onecycle", "constant"] = "steps"
    milestones: tuple[FractionOfRun, ...] = (0.5, 0.75)
    warmup: FractionOfRun = 0.0
    warmup_from: Fraction = 0.02
    floor: Fraction = 0.0
    per_step: bool = False

    def __post_init__(self) -> None:
        check_fields(self)

    def at(self, done: int, steps_per_epoch: int, epochs: int) -> tuple[float, float | None]:
        """The rate's factor, and the momentum if the schedule sets one, after `done` steps."""
        length = epochs * steps_per_epoch if self.per_step else epochs
        position = done if self.per_step else done // steps_per_epoch
        if self.kind == "onecycle":
            return self._one_cycle(position, length)
        factor = 1.0
        if self.kind == "steps":
            factor = 0.1 ** sum(position >= max(1, round(milestone * length)) for milestone in self.milestones)
        elif self.kind == "cosine":
            factor = _cosine(1, self.floor, position / length)
        elif self.kind == "linear":
            factor = 1 + (self.floor - 1) * position / length
        warmup_steps = self.warmup * epochs * steps_per_epoch
        if done < warmup_steps:
            factor = self.warmup_from + (factor - self.warmup_from) * done / warmup_steps
        return factor, None

    def _one_cycle(self, position: int, length: int) -> tuple[float, float]:
        peak = max(self.warmup * length - 1, 0)
        if position < peak:
            return _cosine(1 / 25, 1, position / peak), _cosine(0.95, 0.85, position / peak)
        progress = (position - peak) / max(length - 1 - peak, 1)
        return _cosine(1, 1 / 250_000, progress), _cosine(0.85, 0.95, progress)


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


_SUITED_TO_THE_HARDWARE = {"foreach", "fused", "capturable"}


def for_this_hardware(state: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    """A saved optimiser's state, with the choice of kernels that `optimizer` has: it may have run elsewhere."""
    groups = [
        saved | {name: own[name] for name in _SUITED_TO_THE_HARDWARE & own.keys()}
        for saved, own in zip(state["param_groups"], optimizer.param_groups, strict=True)
    ]
    return state | {"param_groups": groups}


class Rates:
    """How the trainer moves the learning rates. This base leaves them alone."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def settings(self) -> dict[str, Any]:
        """The optimiser's and the schedule's settings, for a `Provenance`."""
        groups = self.optimizer.param_groups
        settings = {"optimizer": type(self.optimizer).__name__, "optimizer groups": len(groups), "schedule": None}
        for number, group in enumerate(groups):
            prefix = "optimizer." if number == 0 else f"optimizer group {number}'s "
            chosen = self.optimizer.defaults.keys() - _SUITED_TO_THE_HARDWARE
            settings |= {prefix + name: describe(group[name]) for name in sorted(chosen) if name in group}
        return settings

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A block within which the schedule may change the optimiser."""
        yield

    def before_step(self, done: int) -> None:
        """`done` steps of the run have been made."""

    def after_step(self) -> None:
        """The optimiser has stepped."""

    def after_epoch(self, line: LogLine) -> None:
        """The epoch has been trained and validated."""

    def state_dict(self) -> dict[str, Any]:
        """Whatever resuming needs beyond the optimiser's state."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over what `state_dict` returned."""


class ScheduledRates(Rates):
    """Follows a `Schedule`. Outside `applied` the optimiser has its own rates, so it can serve another trainer."""

    def __init__(self, optimizer: Optimizer, schedule: Schedule, steps_per_epoch: int, epochs: int) -> None:
        super().__init__(optimizer)
        self._schedule = schedule
        self._steps_per_epoch = steps_per_epoch
        self._epochs = epochs
        self._originals: list[dict[str, Any]] = [
            {name: group[name] for name in ("lr", "momentum") if name in group} for group in optimizer.param_groups
        ]

    def settings(self) -> dict[str, Any]:
        """With the schedule's fields."""
        fields = {f"schedule.{name}": value for name, value in describe(self._schedule).items()}
        return super().settings() | {"schedule": "Schedule"} | fields

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the original rates back afterwards."""
        try:
            yield
        finally:
            for group, original in zip(self.optimizer.param_groups, self._originals, strict=True):
                group.update(original)

    def before_step(self, done: int) -> None:
        """Set the rates for the next step."""
        factor, momentum = self._schedule.at(done, self._steps_per_epoch, self._epochs)
        for group, original in zip(self.optimizer.param_groups, self._originals, strict=True):
            group["lr"] = original["lr"] * factor
            if momentum is not None and group.get("momentum"):
                group["momentum"] = momentum


class TorchRates(Rates):
    """Steps one of torch's schedulers after each `unit`."""

    def __init__(self, optimizer: Optimizer, scheduler: Any, unit: ScheduleUnit) -> None:
        super().__init__(optimizer)
        if scheduler.optimizer is not optimizer:
            raise UserError("The scheduler was built on another optimiser than the trainer's.")
        self._scheduler = scheduler
        self._unit = unit

    def settings(self) -> dict[str, Any]:
        """With the scheduler's own, and without those that it moves."""
        moved = ("lr", "momentum", "betas") if getattr(self._scheduler, "cycle_momentum", False) else ("lr",)
        settings = {name: value for name, value in super().settings().items() if not name.endswith(moved)}
        settings |= {"schedule": type(self._scheduler).__name__, "schedule_unit": self._unit}
        if "initial_lr" in self.optimizer.param_groups[0]:
            settings["optimizer.lr"] = describe(self.optimizer.param_groups[0]["initial_lr"])
        for name, value in self._scheduler.state_dict().items():
            if not name.startswith("_") and name not in _PROGRESS:
                settings[f"schedule.{name}"] = str(describe(value))
        return settings

    def after_step(self) -> None:
        """Step a scheduler that counts steps."""
        if self._unit == "step":
            self._scheduler.step()

    def after_epoch(self, line: LogLine) -> None:
        """Step one that counts epochs. A plateau is one of PGD-20 accuracy in mode "max", and else of the loss."""
        if isinstance(self._scheduler, lr_scheduler.ReduceLROnPlateau):
            watched = line.get("val_pgd20") if self._scheduler.mode == "max" else line["loss"]
            if watched is not None:
                self._scheduler.step(watched)
        elif self._unit == "epoch":
            self._scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        """The scheduler's state."""
        return self._scheduler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the scheduler."""
        self._scheduler.load_state_dict(state)


def build_rates(
    optimizer: Optimizer, schedule: Any, unit: ScheduleUnit | None, steps_per_epoch: int, epochs: int
) -> Rates:
    """The `Rates` for a trainer's `schedule` and `schedule_unit`."""
    if schedule is None:
        return Rates(optimizer)
    if isinstance(schedule, Schedule):
        return ScheduledRates(optimizer, schedule, steps_per_epoch, epochs)
    if not isinstance(schedule, lr_scheduler.LRScheduler):
        raise UserError(f"schedule must be a Schedule or a torch LRScheduler, not {schedule!r}.")
    if unit is None:
        length = getattr(schedule, "total_steps", None) or getattr(schedule, "T_max", 0)
        counts_steps = isinstance(schedule, lr_scheduler.CyclicLR) or length >= max(
            epochs * steps_per_epoch, epochs + 1
        )
        unit = "step" if counts_steps else "epoch"
    return TorchRates(optimizer, schedule, unit)
