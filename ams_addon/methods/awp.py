"""Adversarial weight perturbation (Wu et al., 2020)."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ams_addon.isolation import preserved_buffers
from ams_addon.snapshot import unwrap
from ams_addon.training import Batch, Part, Result, ranks


class WeightPerturbation:
    """Moves each weight matrix uphill by `gamma` times its own norm, for the length of one update.

        with awp.perturbed(lambda: F.cross_entropy(model(x_adv), y)):
            F.cross_entropy(model(x_adv), y).backward()
            optimizer.step()

    Under several ranks all get the same perturbation; `loss` should then call the model inside any DDP wrapper.
    """

    def __init__(self, model: nn.Module, gamma: float = 0.01) -> None:
        if not gamma >= 0:
            raise ValueError(f"gamma must be at least 0, not {gamma}.")
        self.model, self.gamma = unwrap(model), gamma
        self._weights: list[Tensor] = [w for w in self.model.parameters() if w.ndim > 1 and w.requires_grad]
        self._shifts = [torch.zeros_like(weight) for weight in self._weights]  # fixed buffers suit a CUDA graph

    def apply(self, loss: Callable[[], Tensor]) -> None:
        """One forward and backward pass. It leaves running statistics and `.grad` alone."""
        with preserved_buffers(self.model), torch.enable_grad():
            gradients = list(torch.autograd.grad(loss(), self._weights, allow_unused=True, materialize_grads=True))
        with torch.no_grad():
            ranks.average_in_place(gradients)
            weight_norms = torch.stack(torch._foreach_norm(self._weights))
            scales = self.gamma * weight_norms / (torch.stack(torch._foreach_norm(gradients)) + 1e-20)
            for shift, gradient, scale in zip(self._shifts, gradients, scales, strict=True):
                torch.mul(gradient, scale, out=shift)
            torch._foreach_add_(self._weights, self._shifts)
        torch.clear_autocast_cache()  # it holds casts of the unperturbed weights

    def undo(self) -> None:
        with torch.no_grad():
            torch._foreach_sub_(self._weights, self._shifts)
        torch.clear_autocast_cache()

    @contextmanager
    def perturbed(self, loss: Callable[[], Tensor]) -> Iterator[None]:
        self.apply(loss)
        try:
            yield
        finally:
            self.undo()


@dataclass(eq=False)
class AWPPart(Part, key="awp"):
    """AWP on the base objective alone, from the fraction `start` of the run."""

    gamma: float = 0.01
    start: float = 0.0
    order = 10  # it must restore the weights before any other part commits

    def setup(self) -> None:
        self.perturbation = WeightPerturbation(self.step.model, self.gamma)

    def signature(self) -> bool:
        return self.step.epoch > self.step.epochs_in(self.start)

    def capturable(self) -> bool:
        return ranks.world_size() == 1

    def before_forward(self, batch: Batch) -> None:
        if self.signature():
            self.perturbation.apply(lambda: self.step.objective.forward(batch).loss)

    def commit(self, result: Result) -> None:
        if self.signature():
            self.perturbation.undo()
