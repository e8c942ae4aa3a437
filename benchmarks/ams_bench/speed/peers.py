"""The peers' training steps, as their users would write them, with the same attack as ours."""

import contextlib
import io
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import torch
from torch.nn import functional as F

from ams_addon.data.batch import BatchSource
from ams_addon.training import Acceleration
from ams_bench.speed.race import CLASSES, Work, Workload

TORCHATTACKS_MISSING = "not installed: pip install --no-deps torchattacks"
EPS = 8 / 255
STEP_SIZE = 2 / 255
_STEPS = 10


def sgd(model: torch.nn.Module, lr: float = 0.01) -> torch.optim.Optimizer:
    """The optimiser that our step has too."""
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9, nesterov=True, weight_decay=5e-4)


def has_torchattacks() -> bool:
    """Whether that optional peer is installed."""
    return find_spec("torchattacks") is not None


def torchattacks_epochs(model: torch.nn.Module, batches: BatchSource, epochs: int) -> Iterator[None]:
    """A plain float32 loop with the AMS paper's PGD-AT settings. It pauses after each epoch."""
    import torchattacks

    optimizer = sgd(model, lr=0.1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [round(epochs / 2), round(epochs * 0.75)])
    attack = torchattacks.PGD(model, EPS, STEP_SIZE, _STEPS)
    for epoch in range(1, epochs + 1):
        for batch in batches.epoch(epoch, attack.device):
            loss = F.cross_entropy(model(attack(batch.x.contiguous(), batch.labels)), batch.labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        scheduler.step()
        yield


def torchattacks_step(workload: Workload, *, tuned: bool) -> Work | None:
    """A plain loop's step, or a `tuned` one's, with what this hardware gains from. None without torchattacks."""
    if not has_torchattacks():
        return None
    import torchattacks

    suitable = Acceleration.for_hardware(workload.device) if tuned else Acceleration()
    layout = torch.channels_last if suitable.channels_last else torch.contiguous_format
    model: Any = workload.network()
    model.to(memory_format=layout)
    optimizer = sgd(model)
    attack = torchattacks.PGD(model, EPS, STEP_SIZE, _STEPS)
    x, y = (tensor.to(workload.device) for tensor in workload.data())
    x = x.contiguous(memory_format=layout)

    scaler = torch.amp.GradScaler(workload.device.type, enabled=suitable.fp16)

    def step() -> None:
        with torch.autocast(workload.device.type, suitable.half, enabled=suitable.half is not None):
            loss = F.cross_entropy(model(attack(x, y)), y)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return workload.repeated(step)


def art_trainer(workload: Workload, *, trades: bool) -> Any:
    """ART's TRADES trainer, or its plain `AdversarialTrainer`."""
    from art.attacks.evasion import ProjectedGradientDescent  # slow to import
    from art.defences.trainer import AdversarialTrainer, AdversarialTrainerTRADESPyTorch
    from art.estimators.classification import PyTorchClassifier

    model = workload.network()
    shape = (3, workload.image_size, workload.image_size)
    classifier = PyTorchClassifier(model, torch.nn.CrossEntropyLoss(), shape, CLASSES, sgd(model), clip_values=(0, 1))
    options = {"max_iter": _STEPS, "num_random_init": 1, "batch_size": workload.batch_size, "verbose": False}
    attack = ProjectedGradientDescent(classifier, eps=EPS, eps_step=STEP_SIZE, **options)
    if trades:
        return AdversarialTrainerTRADESPyTorch(classifier, attack, beta=6.0)
    return AdversarialTrainer(classifier, attack, ratio=1)


def without_arts_progress_bars() -> contextlib.AbstractContextManager[object]:
    """Its trainers have no option for that."""
    return contextlib.redirect_stderr(io.StringIO())


def art_steps(trainer: Any, workload: Workload) -> Work:
    """One timing's steps, as one epoch of an ART trainer."""
    x, y = (tensor.numpy() for tensor in workload.data(workload.steps))

    def fit() -> None:
        with without_arts_progress_bars():
            trainer.fit(x, y, batch_size=workload.batch_size, nb_epochs=1)

    return fit
