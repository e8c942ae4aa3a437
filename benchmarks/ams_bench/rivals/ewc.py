"""Online elastic weight consolidation (Schwarz et al., 2018)."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ams_addon.isolation import eval_mode
from ams_addon.training import Result, ranks
from ams_addon.training.engine import copy_tensors
from ams_bench.rivals.stages import StagedPart

_GRADIENT_NUMBERS_AT_ONCE = 2**26


def fisher_sum(model: nn.Module, x: Tensor, y: Tensor) -> list[Tensor]:
    """Σ_i p_i·(∇ log p_i)², where p_i is the probability of sample i's label, for each parameter."""
    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def log_probability(weights: dict[str, Tensor], image: Tensor, label: Tensor) -> Tensor:
        return torch.func.functional_call(model, weights, (image[None],))[0].log_softmax(0).gather(0, label[None])[0]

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

    weight: float = 10.0
    decay: float = 1.0
    samples: int = 2048

    def setup(self) -> None:
        self.fisher = [torch.zeros_like(parameter) for parameter in self.step.model.parameters()]
        self.anchor = [torch.zeros_like(parameter) for parameter in self.step.model.parameters()]
        self.active = False

    def signature(self) -> bool:
        return self.active

    def edit_loss(self, result: Result) -> None:
        if self.active:
            triples = zip(self.fisher, self.step.model.parameters(), self.anchor, strict=True)
            result.terms["ewc"] = self.weight * torch.stack([(f * (p - a).square()).sum() for f, p, a in triples]).sum()

    def end_epoch(self) -> None:
        if not self.ends_a_stage():
            return
        step, count = self.step, 0
        fresh = [torch.zeros_like(total) for total in self.fisher]
        wanted = math.ceil(self.samples / (step.batch_size * ranks.world_size()))
        for batch in itertools.islice(step.batches.epoch(step.epoch, step.device), wanted):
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
        return {"active": self.active, "tensors": self.fisher + self.anchor}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.active = state["active"]
        copy_tensors(self.fisher + self.anchor, [tensor.to(self.step.device) for tensor in state["tensors"]])
