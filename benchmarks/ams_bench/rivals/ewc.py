"""Online elastic weight consolidation (Schwarz et al., 2018)."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ams_addon.contract.options import Count, Fraction, NonNegative
from ams_addon.isolation import eval_mode
from ams_addon.modules import copy_tensors
from ams_addon.runtime import ranks
from ams_addon.training import Result, Traits
from ams_bench.rivals.stages import StagedPart

_GRADIENT_NUMBERS_AT_ONCE = 2**26


def fisher_sum(model: nn.Module, x: Tensor, y: Tensor) -> list[Tensor]:
    """Σ_i p_i·(∇ log p_i)², where p_i is the probability of sample i's label, for each parameter."""
    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def log_probability(weights: dict[str, Tensor], image: Tensor, label: Tensor) -> Tensor:
        logits = torch.func.functional_call(model, weights, (image[None],))[0]
        return logits.log_softmax(0).gather(0, label[None])[0]

    sums = [torch.zeros_like(parameter) for parameter in parameters.values()]
    chunk = max(1, _GRADIENT_NUMBERS_AT_ONCE // sum(parameter.numel() for parameter in sums))
    per_sample = torch.func.vmap(torch.func.grad_and_value(log_probability), in_dims=(None, 0, 0))
    with eval_mode(model):
        for images, labels in zip(x.contiguous().split(chunk), y.split(chunk), strict=True):
            gradients, values = per_sample(parameters, images, labels)
            for total, gradient in zip(sums, gradients.values(), strict=True):
                total += torch.tensordot(values.exp(), gradient.square(), dims=1)
    return sums


@dataclass(eq=False)
class ElasticWeightConsolidation(StagedPart, key="ewc"):
    """Ties each weight to its value at the last stage's end, by its Fisher information on `samples` fresh attacks."""

    weight: NonNegative = 10.0
    decay: Fraction = 1.0
    samples: Count = 2048

    traits = Traits(staged=True)

    def setup(self) -> None:
        """Make room for the Fisher information, and for the weights that it ties to."""
        self.fisher = [torch.zeros_like(parameter) for parameter in self.step.model.parameters()]
        self.anchor = [torch.zeros_like(parameter) for parameter in self.step.model.parameters()]
        self.active = False

    def signature(self) -> bool:
        """Whether a stage has ended."""
        return self.active

    def edit_loss(self, result: Result) -> None:
        """Add the penalty."""
        if self.active:
            triples = zip(self.fisher, self.step.model.parameters(), self.anchor, strict=True)
            penalties = [(fisher * (weight - anchor).square()).sum() for fisher, weight, anchor in triples]
            result.terms["ewc"] = self.weight * torch.stack(penalties).sum()

    def end_epoch(self) -> None:
        """At a stage's end, add its Fisher information and move the anchor."""
        if not self.ends_a_stage():
            return
        step = self.step
        fresh = [torch.zeros_like(total) for total in self.fisher]
        count = 0
        batches_wanted = math.ceil(self.samples / (step.batch_size * ranks.world_size()))
        for batch in itertools.islice(step.batches.epoch(step.epoch, step.device), batches_wanted):
            step.objective.prepare(batch)
            x_adv = (batch.extras | step.objective.craft(batch))["x_adv"]
            torch._foreach_add_(fresh, fisher_sum(step.model, x_adv, batch.labels))
            count += len(x_adv)
        ranks.average_in_place(fresh)
        torch._foreach_mul_(self.fisher, self.decay)
        torch._foreach_add_(self.fisher, fresh, alpha=1 / count)
        copy_tensors(self.anchor, step.model.parameters())
        self.active = True

    def state_dict(self) -> dict[str, Any]:
        """The Fisher information and the anchor."""
        return {"active": self.active, "tensors": self.fisher + self.anchor}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over what `state_dict` returned."""
        self.active = state["active"]
        copy_tensors(self.fisher + self.anchor, [tensor.to(self.step.device) for tensor in state["tensors"]])
