"""The training step, written once: prepare, compute, commit."""

import logging
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from ams_addon.contract.errors import UserError, listed
from ams_addon.data.batch import Batch, BatchSource
from ams_addon.modules import tensors_in, tensors_of
from ams_addon.runtime import ranks
from ams_addon.runtime.acceleration import Acceleration
from ams_addon.runtime.graphs import GraphedFunction, Work
from ams_addon.runtime.layout import ChannelsLastWeights
from ams_addon.runtime.scaling import LossScaling
from ams_addon.training.log import add_entries
from ams_addon.training.parts import Objective, Part, Result, StepContext

logger = logging.getLogger("ams")


class Step:
    """An objective and its parts, applied to a model. `step(batch)` makes one update and returns its `Result`.

    Args:
        model: the live model.
        objective: the base method.
        parts: its modifications, each kind at most once, in any order.
        optimizer: it stays outside the CUDA graph, so any optimiser works.
        batches: the run's data, from which parts learn its length.
        batch_size: this rank's share of a full batch.
        epochs: the run's length.
        acceleration: the speed-ups to use, already checked.
        seed: for parts that draw numbers of their own.
    """

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        parts: Iterable[Part],
        optimizer: torch.optim.Optimizer,
        *,
        batches: BatchSource,
        batch_size: int,
        epochs: int,
        acceleration: Acceleration,
        seed: int = 0,
    ) -> None:
        self.model = model
        self.objective = objective
        self.parts = ordered_parts(objective, parts)
        self.optimizer = optimizer
        self._acceleration = acceleration
        device = next(model.parameters()).device
        # Nothing in the context refers to the step. In a cycle, its graphs would be freed at some unsafe moment.
        self.context = StepContext(
            model=model,
            engine=acceleration.engine(model, batch_size),
            scaling=LossScaling(device, enabled=acceleration.fp16),
            objective=objective,
            batches=batches,
            batch_size=batch_size,
            epochs=epochs,
            seed=seed,
            evaluated_model=partial(_evaluated_model, self.parts, model),
            attack_terms=partial(_attack_terms, self.parts),
        )
        self._layout = ChannelsLastWeights(model, optimizer) if acceleration.channels_last else None
        with self.weights_laid_out():  # the parts' copies of the model then have that layout too
            for part in self.parts:
                part.step = self.context
                part.setup()
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._communicates = ranks.world_size() > 1 and any(part.traits.communicates for part in self.parts)
        self.graphed = self._graphed_function() if acceleration.graph else None

    @property
    def acceleration(self) -> Acceleration:
        """The speed-ups that really run."""
        return replace(self._acceleration, graph=self.graphed is not None and self.graphed.failure is None)

    def __call__(self, batch: Batch) -> Result:
        """Train on `batch`."""
        batch = replace(batch, extras=dict(batch.extras))
        for part in self.parts:
            part.prepare(batch)
        if self.graphed and self._may_replay(batch):
            work = Work([lambda inputs: self.compute(Batch(**inputs))], self._changed_in_place)
            result, gradients = self.graphed(work, vars(batch), tuple(part.signature() for part in self.parts))
        else:
            result, gradients = self.compute(batch)
        self.commit(result, gradients)
        return result

    def compute(self, batch: Batch) -> tuple[Result, list[Tensor | None]]:
        """Attack, forward and backward, with fixed shapes and no host synchronisation. Also returns the gradients."""
        batch = replace(batch, extras=dict(batch.extras))
        for part in self.parts:
            part.before_attack(batch)
        batch.extras.update(self.objective.craft(batch))
        for part in self.parts:
            part.before_forward(batch)
        result = self.objective.forward(batch)
        for part in self.parts:
            _edit_loss(part, result)
        for parameter in self.parameters:
            parameter.grad = None
        self.context.scaling.scaled(result.loss).backward()
        # Letting go of the autograd graph frees its nodes, which are tied to the stream that they first ran on.
        for named in (result.outputs, result.terms, result.metrics):
            named.update({name: tensor.detach() for name, tensor in named.items()})
        return result, [parameter.grad for parameter in self.parameters]

    def commit(self, result: Result, gradients: list[Tensor | None]) -> None:
        """The update. It stays outside the graph, so any optimiser and any schedule work unchanged."""
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient
        ranks.average_in_place([gradient for gradient in gradients if gradient is not None])
        self.context.scaling.unscale(self.optimizer)
        for part in self.parts:
            part.edit_gradients()
        self.context.scaling.step(self.optimizer)
        for part in self.parts:
            part.commit(result)

    def weights_laid_out(self) -> AbstractContextManager[None]:
        """A block in which the model's weights have the fastest layout. Afterwards they have their own again."""
        return nullcontext() if self._layout is None else self._layout.in_use()

    def begin_epoch(self, epoch: int) -> None:
        """Start `epoch`, counted from 1, in training mode."""
        self.context.epoch = epoch
        self.model.train()
        for part in self.parts:
            part.begin_epoch()

    def end_epoch(self) -> None:
        """Give all ranks the same buffers, and let the parts close the epoch."""
        ranks.broadcast_from_first(list(self.model.buffers()))
        for part in self.parts:
            part.end_epoch()

    def evaluated_model(self) -> nn.Module:
        """The model to validate and export: the live one, unless a part such as averaging offers another."""
        return self.context.evaluated_model()

    def _graphed_function(self) -> GraphedFunction | None:
        unfit = [part.key for part in self.parts if not part.capturable()]
        if unfit:
            logger.warning("Running the step without a CUDA graph: %s cannot be captured here.", listed(unfit))
            return None
        return GraphedFunction(self.context.device, "the step", with_other_ranks=self._communicates)

    def _may_replay(self, batch: Batch) -> bool:
        """Ranks that communicate must capture at the same step, and their short batches need not be alike."""
        in_step = not self._communicates or len(batch.x) == self.context.batch_size
        return in_step and all(part.capturable() for part in self.parts)  # a part may opt out for some epochs

    def _changed_in_place(self) -> list[Tensor]:
        return tensors_of(self.model) + tensors_in([vars(part) for part in self.parts])


def ordered_parts(objective: Objective, parts: Iterable[Part]) -> list[Part]:
    """The objective and its parts in the order in which they run."""
    given = list(parts)
    if not isinstance(objective, Objective):
        raise UserError(f"Expected an objective, such as PGDAT(attack) or TRADES(attack), not {objective!r}.")
    for part in given:
        if not isinstance(part, Part) or isinstance(part, Objective):
            raise UserError(f"Expected parts, such as AMSPart() or AWPPart(), not {part!r}.")
    if len({part.key for part in given}) < len(given):
        raise UserError("A step takes each kind of part once.")
    return sorted([objective, *given], key=lambda part: part.order)


def _evaluated_model(parts: list[Part], live: nn.Module) -> nn.Module:
    offers = (part.evaluated_model() for part in parts)
    return next((model for model in offers if model is not None), live)


def _attack_terms(parts: list[Part], logits: Tensor, batch: Batch) -> list[Tensor]:
    terms = (part.attack_loss(logits, batch) for part in parts)
    return [term for term in terms if term is not None]


def _edit_loss(part: Part, result: Result) -> None:
    """Parts change each other's terms on purpose, but never each other's metrics."""
    earlier = dict(result.metrics)
    part.edit_loss(result)
    added = {name: value for name, value in result.metrics.items() if value is not earlier.get(name)}
    result.metrics = earlier
    add_entries(result.metrics, added, part.key)
