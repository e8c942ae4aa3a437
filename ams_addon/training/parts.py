"""The interface of a step: one objective, and any number of parts that modify it."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ams_addon.attacks import PGD, ThreatModel
from ams_addon.contract.options import check_fields
from ams_addon.data.batch import Batch, BatchSource
from ams_addon.runtime import ranks
from ams_addon.runtime.engine import Engine
from ams_addon.runtime.scaling import LossScaling


class Order(IntEnum):
    """The order in which each hook visits the parts. Parts of one rank keep the order in which they were given."""

    OBJECTIVE = 0
    OBSERVE = 5  # sees the weights before they are perturbed
    PERTURB_WEIGHTS = 10  # restores them before any other part commits
    AVERAGE_WEIGHTS = 15  # is up to date before a snapshot is taken of it
    REPLACE_TARGETS = 20  # sets the supervised term anew, so it precedes all that change that term
    SMOOTH_TARGETS = 25
    SHARE_SUPERVISED_TERM = 30
    RESCALE_TERMS = 40  # rescales the terms so far, and leaves regularisers alone
    REGULARISE = 50
    CLIP_GRADIENTS = 90


@dataclass(frozen=True)
class Traits:
    """What a method declares about itself, so that recipes, reports and benchmarks need not know it by name.

    Args:
        needs_labels: it cannot work without labels. An objective that can is a pre-training.
        needs_attack: it means nothing in a run that makes no adversarial examples.
        needs_indices: it keeps something for each training image, so each must have an index.
        attacks: for an objective, how many times it runs the attack in a step.
        passes: its cost beyond the attack, in forward passes of the batch. A training pass is three.
        staged: it acts only once a stage of the run has ended.
        observes_only: it leaves training as it would be without it.
        communicates: under several ranks, its replayed hooks call collectives.
        trains_new_head: for an objective, it starts from a fresh last layer.
        needs_pseudo_labels: for an objective, it takes `pseudo_labels`, which the run must supply.
    """

    needs_labels: bool = True
    needs_attack: bool = False
    needs_indices: bool = False
    attacks: int = 0
    passes: float = 0
    staged: bool = False
    observes_only: bool = False
    communicates: bool = False
    trains_new_head: bool = False
    needs_pseudo_labels: bool = False


@dataclass
class Result:
    """What a step computed. The loss is the sum of `terms`; terms and `metrics` are averaged into the log.

    Args:
        batch: with the inputs that the objective crafted, such as "x_adv".
        outputs: the model's outputs by name, such as "logits_adv", [batch, classes].
        terms: scalars.
        metrics: scalars or vectors, without gradient.
    """

    batch: Batch
    outputs: dict[str, Tensor]
    terms: dict[str, Tensor]
    metrics: dict[str, Tensor] = field(default_factory=dict)

    @property
    def loss(self) -> Tensor:
        """The sum of the terms."""
        first, *rest = self.terms.values()
        return sum(rest, first)

    def scale(self, names: Iterable[str], factor: float) -> None:
        """Multiply those of the named terms that exist."""
        self.terms.update({name: factor * self.terms[name] for name in names if name in self.terms})


@dataclass
class DistillationInputs:
    """Where distillation attaches to an objective: the arguments of `AMS.loss`, and a factor on its term.

    `clean_inputs` are `inputs` before the attack, where the objective has those.
    """

    inputs: Tensor
    logits: Tensor
    labels: Tensor
    heads: list[int] | None = None
    weight: float = 1.0
    clean_inputs: Tensor | None = None


@dataclass
class StepContext:
    """All that a part sees of the run, as its `step`. The optimiser and the other parts are not in it.

    Args:
        model: the live model.
        engine: runs it, or a copy of it, with the run's acceleration.
        scaling: under fp16, a part that takes the weights' gradients itself passes its loss through this.
        objective: the base method.
        batches: the run's data.
        batch_size: this rank's share of a full batch.
        epochs: the run's length.
        seed: the run's seed.
        evaluated_model: returns the model to validate and export.
        attack_terms: returns the parts' additions, each [batch], to what the attack maximises at some logits.
        epoch: the current epoch, counted from 1.
    """

    model: nn.Module
    engine: Engine
    scaling: LossScaling
    objective: "Objective"
    batches: BatchSource
    batch_size: int
    epochs: int
    seed: int
    evaluated_model: Callable[[], nn.Module]
    attack_terms: Callable[[Tensor, Batch], list[Tensor]]
    epoch: int = 0

    @property
    def device(self) -> torch.device:
        """Where the model is."""
        return next(self.model.parameters()).device

    def epochs_in(self, fraction: float) -> int:
        """The whole number of epochs in a fraction of the run."""
        return round(fraction * self.epochs)


class Part:
    """A modification of the training step. Override the hooks you need; they are listed in the order they run.

    The four hooks from `before_attack` to `edit_loss` may be replayed as a CUDA graph, where Python does not run: they
    must keep shapes fixed, read no tensor's value, and change only the part's own tensors or the model's, in place.

    A `key` enters the class in `Part.registry`, the one table of methods. Recipes then offer it under that key, with
    its constructor's options, whose ranges and choices are checked from their annotations.

    Example:
        @dataclass(eq=False)
        class LogitPenalty(Part, key="logit_penalty"):
            weight: NonNegative = 0.01

            def edit_loss(self, result):
                result.terms["logit_penalty"] = self.weight * result.outputs["logits_adv"].square().mean()
    """

    registry: ClassVar[dict[str, type["Part"]]] = {}
    key: ClassVar[str] = ""
    order: ClassVar[int] = Order.REGULARISE
    traits: ClassVar[Traits] = Traits()
    step: StepContext

    def __init_subclass__(cls, key: str = "") -> None:
        cls.key = key or cls.__name__
        if key:
            Part.registry[key] = cls

    def __post_init__(self) -> None:
        check_fields(self)

    def options(self) -> dict[str, Any]:
        """The constructor's options, as the attributes of the same names hold them. A checkpoint records them."""
        if dataclasses.is_dataclass(self):
            return {each.name: getattr(self, each.name) for each in dataclasses.fields(self) if each.init}
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters if hasattr(self, name)}

    def passes(self) -> float:
        """`traits.passes`, for a part whose options change that."""
        return self.traits.passes

    def setup(self) -> None:
        """Once, when `self.step` is set."""

    def begin_epoch(self) -> None:
        """`self.step.epoch` is the epoch about to run, counted from 1."""

    def signature(self) -> Hashable:
        """Anything that decides which operations the replayed hooks run. A change causes a new capture."""
        return None

    def capturable(self) -> bool:
        """False keeps the step out of a CUDA graph."""
        return not self.traits.communicates or ranks.can_be_captured()

    def prepare(self, batch: Batch) -> None:
        """Eager work before the step, such as sampling. Put tensors into `batch.extras`."""

    def before_attack(self, batch: Batch) -> None:
        """Sees the clean batch."""

    def attack_loss(self, logits: Tensor, batch: Batch) -> Tensor | None:
        """An addition, [batch], to what the attack maximises."""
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
        """Entries for this epoch's line of the log, read before `end_epoch`. A name that is taken gets the key."""
        return {}

    def evaluated_model(self) -> nn.Module | None:
        """A model to validate and export in place of the live one."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values, the same on every rank."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called after `setup`: to resume, or in place of `end_epoch` to forget an epoch that collapsed."""


class Objective(Part):
    """The base method. It owns the attacks and the forward passes."""

    order = Order.OBJECTIVE
    traits = Traits(attacks=1, passes=3)
    threat: ThreatModel | None = None  # under which to validate; unknown for some attacks of other libraries
    supervised = "logits_adv"  # the output behind the "ce" term
    radius_factor = 1.0  # on the training attack's radius, for a part to set between epochs

    def short_attack(self) -> PGD | None:
        """The training attack, if it has so few steps that a model may overfit it. The trainer then keeps watch."""
        return None

    def strengthen(self) -> None:
        """Replace the `short_attack` by a longer one, for the rest of the run."""
        raise NotImplementedError

    def craft(self, batch: Batch) -> dict[str, Tensor]:
        """Named inputs to add to the batch, such as "x_adv"."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> Result:
        """The training passes, and the base method's loss terms."""
        raise NotImplementedError

    def check_model(self, batch: Batch) -> None:
        """Refuse a model that this objective cannot attack. It may run it in eval mode on a few samples."""

    def student(self) -> nn.Module:
        """The module of which teachers are snapshots."""
        return self.step.model

    def distillation_inputs(self, result: Result) -> DistillationInputs:
        """What teachers see, and the student's logits for it."""
        batch = result.batch
        return DistillationInputs(batch["x_adv"], result.outputs["logits_adv"], batch.labels, clean_inputs=batch.x)

    def clean_logits(self, result: Result) -> Tensor:
        """The training-mode output on the clean batch, at the cost of a pass only if there has been none."""
        if "logits_clean" not in result.outputs:
            result.outputs["logits_clean"] = self.step.engine(result.batch.x)
        return result.outputs["logits_clean"]
