"""The training step, written once: prepare, compute, commit."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from ams_addon.training import ranks
from ams_addon.training.acceleration import Acceleration
from ams_addon.training.batches import Batch, BatchSource
from ams_addon.training.graph import CudaRecorder, Replayed
from ams_addon.training.parts import Objective, Part, Result


class Step:
    """An objective and its parts, applied to a model. `batch_size` is this rank's share of a full batch."""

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
        self.model, self.objective, self.optimizer, self.acceleration = model, objective, optimizer, acceleration
        self.batches, self.batch_size, self.epochs, self.seed = batches, batch_size, epochs, seed
        self.parts = sorted([objective, *parts], key=lambda part: part.order)
        if len({part.key for part in self.parts}) < len(self.parts):
            raise ValueError("A step takes each kind of part once.")
        self.device = next(model.parameters()).device
        self.engine = acceleration.engine(model, batch_size)
        self.epoch = 0
        for part in self.parts:
            part.step = self
            part.setup()
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.replayed = Replayed(self.compute, CudaRecorder()) if acceleration.graph else None

    def __call__(self, batch: Batch) -> Result:
        batch = replace(batch, extras=dict(batch.extras))
        for part in self.parts:
            part.prepare(batch)
        if self.replayed and len(batch.x) == self.batch_size and all(part.capturable() for part in self.parts):
            result, gradients = self.replayed(batch, tuple(part.signature() for part in self.parts))
        else:
            result, gradients = self.compute(batch)
        self.commit(result, gradients)
        return result

    def compute(self, batch: Batch) -> tuple[Result, list[Tensor | None]]:
        """Attack, forward and backward, with fixed shapes and no host synchronisation."""
        batch = replace(batch, extras=dict(batch.extras))
        for part in self.parts:
            part.before_attack(batch)
        batch.extras.update(self.objective.craft(batch))
        for part in self.parts:
            part.before_forward(batch)
        result = self.objective.forward(batch)
        for part in self.parts:
            part.edit_loss(result)
        for parameter in self.parameters:
            parameter.grad = None
        result.loss.backward()
        # Letting go of the autograd graph frees its nodes, which are tied to the stream that they first ran on.
        for named in (result.outputs, result.terms, result.metrics):
            named.update({name: tensor.detach() for name, tensor in named.items()})
        return result, [parameter.grad for parameter in self.parameters]

    def commit(self, result: Result, gradients: list[Tensor | None]) -> None:
        """The update. It stays outside the graph, so any optimiser and any schedule work unchanged."""
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient
        ranks.average_in_place([gradient for gradient in gradients if gradient is not None])
        for part in self.parts:
            part.edit_gradients()
        self.optimizer.step()
        for part in self.parts:
            part.commit(result)

    def begin_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self.model.train()
        for part in self.parts:
            part.begin_epoch()

    def end_epoch(self) -> None:
        ranks.adopt_first_ranks(list(self.model.buffers()))
        for part in self.parts:
            part.end_epoch()

    def epochs_in(self, fraction: float) -> int:
        return round(fraction * self.epochs)

    def evaluated_model(self) -> nn.Module:
        """The model to validate and export: the live one, unless a part such as averaging offers another."""
        return next((model for part in self.parts if (model := part.evaluated_model()) is not None), self.model)
