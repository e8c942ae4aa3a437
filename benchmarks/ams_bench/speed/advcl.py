"""Our AdvCL pre-training step against a straightforward float32 one."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ams_addon.data.augment import contrastive_view, crop_and_flip
from ams_addon.isolation import eval_mode
from ams_addon.methods.advcl import AdvCL, Branch, ContrastiveModel, contrastive_loss, high_frequencies
from ams_bench.recipes.pieces import compose
from ams_bench.speed import peers
from ams_bench.speed.race import Speedup, Work, Workload, race
from ams_bench.speed.steps import our_step

_COUNTS = (2, 10, 50, 100, 500)
_ATTACK_STEPS = 5


def pretraining_step(workload: Workload) -> Iterator[Speedup]:
    """One comparison, on the paper's five cluster heads."""
    rows = torch.arange(workload.steps * workload.batch_size)
    labels = torch.stack([count - 1 - rows % count for count in _COUNTS], dim=1)
    contenders = {
        "ours": our_step(workload, compose(f"cifar10-{AdvCL.key}"), pseudo_labels=labels),
        "plain": _straightforward_step(workload, labels[: workload.batch_size]),
    }
    timings = race("pre-training", contenders, workload)
    yield Speedup("AdvCL pre-training step", timings["ours"], "a straightforward float32 step", timings["plain"])


def _straightforward_step(workload: Workload, pseudo_labels: Tensor) -> Work:
    """As the method is specified: all five views pass through the model on each attack step.

    It borrows our batched augmentation and contrastive loss, so only the step itself is compared.
    """
    network: Any = workload.network()
    x = workload.data()[0].to(workload.device)
    labels = pseudo_labels.to(workload.device)
    with eval_mode(network):
        model = ContrastiveModel(network, network.features(x[:1]).shape[1], _COUNTS).to(workload.device)
    optimizer = peers.sgd(model.train())

    def loss(adversarial: list[Tensor], normal: list[Tensor]) -> Tensor:
        projections = [model(adversarial[0], Branch.CONTRASTIVE), *(model(view, Branch.NORMAL) for view in normal)]
        heads = model(adversarial[1], Branch.CLUSTER).split(_COUNTS, dim=1)
        clusters = [F.cross_entropy(head, column) for head, column in zip(heads, labels.T, strict=True)]
        return contrastive_loss(projections) + 0.2 * torch.stack(clusters).mean()

    def moved(view: Tensor, gradient: Tensor, base: Tensor) -> Tensor:
        stepped = view.detach() + peers.STEP_SIZE * gradient.sign()
        return stepped.clamp(base - peers.EPS, base + peers.EPS).clamp(0, 1)

    def step() -> None:
        base = crop_and_flip(x).contiguous()
        normal = [view.contiguous() for view in (contrastive_view(x), contrastive_view(x), high_frequencies(base))]
        adversarial = [base + torch.empty_like(base).uniform_(-peers.EPS, peers.EPS) for _ in range(2)]
        for _ in range(_ATTACK_STEPS):
            gradients = torch.autograd.grad(loss([view.requires_grad_() for view in adversarial], normal), adversarial)
            adversarial = [moved(view, gradient, base) for view, gradient in zip(adversarial, gradients, strict=True)]
        optimizer.zero_grad()
        loss(adversarial, normal).backward()
        optimizer.step()

    return workload.repeated(step)
