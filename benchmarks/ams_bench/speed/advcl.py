"""Our AdvCL pre-training step against a straightforward float32 one."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ams_addon.isolation import eval_mode
from ams_addon.methods.advcl import Branch, ContrastiveModel, contrastive_loss, high_frequencies
from ams_addon.training.augment import contrastive_view, crop_and_flip
from ams_bench.speed import peers
from ams_bench.speed.race import Comparison, Work, Workload, race
from ams_bench.speed.steps import our_step

_COUNTS = (2, 10, 50, 100, 500)


def _straightforward_step(workload: Workload, pseudo_labels: Tensor) -> Work:
    """As the method is specified: all five views pass through the model on each attack step.

    It borrows our batched augmentation and contrastive loss, so only the step itself is compared.
    """
    network: Any = workload.network()
    x, labels = workload.data()[0].to(workload.device), pseudo_labels.to(workload.device)
    with eval_mode(network):
        model = ContrastiveModel(network, network.features(x[:1]).shape[1], _COUNTS).to(workload.device)
    optimizer = peers.sgd(model.train())

    def loss(adversarial: list[Tensor], normal: list[Tensor]) -> Tensor:
        projections = [model(adversarial[0], Branch.CONTRASTIVE), *(model(view, Branch.NORMAL) for view in normal)]
        heads = model(adversarial[1], Branch.CLUSTER).split(_COUNTS, dim=1)
        clusters = [F.cross_entropy(head, column) for head, column in zip(heads, labels.T, strict=True)]
        return contrastive_loss(projections) + 0.2 * torch.stack(clusters).mean()

    def step() -> None:
        base = crop_and_flip(x).contiguous()
        normal = [view.contiguous() for view in (contrastive_view(x), contrastive_view(x), high_frequencies(base))]
        adversarial = [base + torch.empty_like(base).uniform_(-8 / 255, 8 / 255) for _ in range(2)]
        for _ in range(5):
            gradients = torch.autograd.grad(loss([each.requires_grad_() for each in adversarial], normal), adversarial)
            moved = (each.detach() + 2 / 255 * g.sign() for each, g in zip(adversarial, gradients, strict=True))
            adversarial = [each.clamp(base - 8 / 255, base + 8 / 255).clamp(0, 1) for each in moved]
        optimizer.zero_grad()
        loss(adversarial, normal).backward()
        optimizer.step()

    return workload.repeated(step)


def pretraining_step(workload: Workload) -> Iterator[Comparison]:
    labels = torch.stack([count - 1 - torch.arange(workload.batch_size) % count for count in _COUNTS], dim=1)
    contenders = {
        "ours": our_step(workload, "advcl", pseudo_labels=labels),
        "plain": _straightforward_step(workload, labels),
    }
    timings = race("advcl", contenders, workload)
    yield Comparison("AdvCL pre-training step", timings["ours"], "a straightforward float32 step", timings["plain"])
