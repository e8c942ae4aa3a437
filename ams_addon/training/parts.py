"""The interface of a step: one objective, and any number of parts that modify it."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor, nn

from ams_addon.attacks import ThreatModel
from ams_addon.training.batches import Batch

if TYPE_CHECKING:
    from ams_addon.training.step import Step


@dataclass
class Result:
    """What a step computed. The loss is the sum of `terms`; terms and `metrics` are averaged into the log."""

    batch: Batch
    outputs: dict[str, Tensor]
    terms: dict[str, Tensor]
    metrics: dict[str, Tensor] = field(default_factory=dict)

    @property
    def loss(self) -> Tensor:
        first, *rest = self.terms.values()
        return sum(rest, first)

    def scale(self, names: Iterable[str], factor: float) -> None:
        self.terms.update({name: factor * self.terms[name] for name in names if name in self.terms})


@dataclass
class Lesson:
    """Where distillation attaches: teachers see `inputs`, and their columns line up with `logits` side by side."""

    inputs: Tensor
    logits: list[Tensor]
    labels: list[Tensor]
    weight: float = 1.0


class Part:
    """A modification of the training step. Override the hooks you need; they are listed in the order they run.

    `class Mine(Part, key="mine")` makes the part available to recipes as `mine:`, with its constructor's options.
    The four hooks from `before_attack` to `edit_loss` may be replayed as a CUDA graph, where Python does not run: they
    must keep shapes fixed, read no tensor's value, and change state only in place.
    """

    registry: ClassVar[dict[str, type["Part"]]] = {}
    key: ClassVar[str] = ""
    order: ClassVar[int] = 50  # lower runs first; parts that replace a term come before those that scale it
    step: "Step"

    def __init_subclass__(cls, key: str = "") -> None:
        cls.key = key or cls.__name__
        if key:
            Part.registry[key] = cls

    def setup(self) -> None:
        """Once, when `self.step` is set."""

    def begin_epoch(self) -> None:
        """`self.step.epoch` is the epoch about to run, counted from 1."""

    def signature(self) -> Hashable:
        """Anything that decides which operations the replayed hooks run. A change causes a new capture."""
        return None

    def capturable(self) -> bool:
        return True

    def prepare(self, batch: Batch) -> None:
        """Eager work before the step, such as sampling. Put tensors into `batch.extras`."""

    def before_attack(self, batch: Batch) -> None:
        """Sees the clean batch."""

    def attack_loss(self, logits: Tensor, batch: Batch) -> Tensor | None:
        """A per-sample addition to what the attack maximises."""
        return None

    def before_forward(self, batch: Batch) -> None:
        """The adversarial batch exists; the training pass comes next."""

    def edit_loss(self, result: Result) -> None:
        """Add, scale or replace loss terms."""

    def edit_gradients(self) -> None:
        """Gradients are averaged across ranks; the optimiser comes next."""

    def commit(self, result: Result) -> None:
        """Eager work after the optimiser's step. Copy any tensor of `result` that you keep."""

    def end_epoch(self) -> None:
        """Buffers are identical on all ranks by now."""

    def report(self) -> dict[str, Any]:
        """Entries for this epoch's line of the log, read before `end_epoch`."""
        return {}

    def evaluated_model(self) -> nn.Module | None:
        """A model to validate and export in place of the live one."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values, the same on every rank."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called after `setup`, between epochs."""


class Objective(Part):
    """The base method. It owns the attacks and the forward passes."""

    order = 0
    threat: ThreatModel
    supervised = "logits_adv"  # the output behind the "ce" term

    def craft(self, batch: Batch) -> dict[str, Tensor]:
        """Named inputs to add to the batch, such as "x_adv"."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> Result:
        raise NotImplementedError

    def student(self) -> nn.Module:
        """The module of which teachers are snapshots."""
        return self.step.model

    def lesson(self, result: Result) -> Lesson:
        return Lesson(result.batch["x_adv"], [result.outputs["logits_adv"]], [result.batch.labels])

    def clean_logits(self, result: Result) -> Tensor:
        """The training-mode output on the clean batch, at the cost of a pass only if there has been none."""
        if "logits_clean" not in result.outputs:
            result.outputs["logits_clean"] = self.step.engine(result.batch.x)
        return result.outputs["logits_clean"]
