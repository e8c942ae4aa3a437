"""Adversarial weight perturbation (Wu et al., 2020)."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ams_addon.contract.options import FractionOfRun, NonNegative, checked
from ams_addon.isolation import preserved_buffers
from ams_addon.modules import unwrap
from ams_addon.runtime import ranks
from ams_addon.training import Batch, Order, Part, Result, Traits


class WeightPerturbation:
    """Moves each weight matrix uphill by `gamma` times its own norm, for the length of one update.

    Under several ranks all get the same perturbation; `loss` should then call the model inside any DDP wrapper.

    Example:
        with awp.perturbed(lambda: F.cross_entropy(model(x_adv), y)):
            F.cross_entropy(model(x_adv), y).backward()
            optimizer.step()
    """

    @checked
    def __init__(self, model: nn.Module, gamma: NonNegative = 0.01) -> None:
        self.model = unwrap(model)
        self.gamma = gamma
        trained = (parameter for parameter in self.model.parameters() if parameter.requires_grad)
        self._weights: list[Tensor] = [parameter for parameter in trained if parameter.ndim > 1]
        self._shifts = [torch.zeros_like(weight) for weight in self._weights]  # fixed buffers suit a CUDA graph

    def apply(self, loss: Callable[[], Tensor]) -> None:
        """Perturb up the gradient of `loss()`. That one pass leaves running statistics and `.grad` alone."""
        with preserved_buffers(self.model), torch.enable_grad():
            gradients = list(torch.autograd.grad(loss(), self._weights, allow_unused=True, materialize_grads=True))
        with torch.no_grad():
            for gradient in gradients:  # an overflow in fp16 would never come off the weights again
                gradient.nan_to_num_(0.0, 0.0, 0.0)
            ranks.average_in_place(gradients)
            weight_norms = torch.stack(torch._foreach_norm(self._weights))
            gradient_norms = torch.stack(torch._foreach_norm(gradients))
            scales = self.gamma * weight_norms / (gradient_norms + 1e-20)
            for shift, gradient, scale in zip(self._shifts, gradients, scales, strict=True):
                torch.mul(gradient, scale, out=shift)
            torch._foreach_add_(self._weights, self._shifts)
        torch.clear_autocast_cache()  # it holds casts of the unperturbed weights

    def undo(self) -> None:
        """Subtract the last perturbation, keeping any update made meanwhile."""
        with torch.no_grad():
            torch._foreach_sub_(self._weights, self._shifts)
        torch.clear_autocast_cache()

    @contextmanager
    def perturbed(self, loss: Callable[[], Tensor]) -> Iterator[None]:
        """`apply` before the block and `undo` after it."""
        self.apply(loss)
        try:
            yield
        finally:
            self.undo()


@dataclass(eq=False)
class AWPPart(Part, key="awp"):
    """`WeightPerturbation` up the base objective alone, from the fraction `start` of the run."""

    gamma: NonNegative = 0.01
    start: FractionOfRun = 0.0

    order = Order.PERTURB_WEIGHTS
    traits = Traits(needs_labels=False, passes=4, communicates=True)

    @property
    def active(self) -> bool:
        """Whether this epoch is perturbed."""
        return self.step.epoch > self.step.epochs_in(self.start)

    def setup(self) -> None:
        """Make room for the perturbation."""
        self.perturbation = WeightPerturbation(self.step.model, self.gamma)

    def signature(self) -> bool:
        """Whether it is active."""
        return self.active

    def before_forward(self, batch: Batch) -> None:
        """Perturb the weights."""
        if self.active:
            step = self.step
            self.perturbation.apply(lambda: step.scaling.scaled(step.objective.forward(batch).loss))

    def commit(self, result: Result) -> None:
        """Take the perturbation off again."""
        if self.active:
            self.perturbation.undo()
