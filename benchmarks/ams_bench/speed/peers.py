"""The peers' training steps, as their users would write them, with the same attack as ours."""

import contextlib
import io
from typing import Any

import torch
from torch.nn import functional as F

from ams_bench.speed.race import Work, Workload

TORCHATTACKS_MISSING = "not installed: pip install --no-deps torchattacks"
_EPS, _STEP, _STEPS = 8 / 255, 2 / 255, 10


def sgd(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, nesterov=True, weight_decay=5e-4)


def torchattacks_step(workload: Workload, tuned: bool) -> Work | None:
    try:
        import torchattacks
    except ImportError:
        return None
    layout = torch.channels_last if tuned else torch.contiguous_format
    model: Any = workload.network()
    model.to(memory_format=layout)
    optimizer, attack = sgd(model), torchattacks.PGD(model, _EPS, _STEP, _STEPS)
    x, y = (tensor.to(workload.device) for tensor in workload.data())
    x = x.contiguous(memory_format=layout)

    def step() -> None:
        with torch.autocast(workload.device.type, torch.bfloat16, enabled=tuned):
            loss = F.cross_entropy(model(attack(x, y)), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return workload.repeated(step)


def art_trainer(workload: Workload, trades: bool) -> Any:
    from art.attacks.evasion import ProjectedGradientDescent
    from art.defences.trainer import AdversarialTrainer, AdversarialTrainerTRADESPyTorch
    from art.estimators.classification import PyTorchClassifier

    model, shape = workload.network(), (3, workload.image_size, workload.image_size)
    classifier = PyTorchClassifier(model, torch.nn.CrossEntropyLoss(), shape, 10, sgd(model), clip_values=(0, 1))
    options = {"max_iter": _STEPS, "num_random_init": 1, "batch_size": workload.batch_size, "verbose": False}
    attack = ProjectedGradientDescent(classifier, eps=_EPS, eps_step=_STEP, **options)
    return (
        AdversarialTrainerTRADESPyTorch(classifier, attack, 6.0)
        if trades
        else AdversarialTrainer(classifier, attack, 1)
    )


def art_steps(trainer: Any, workload: Workload) -> Work:
    x, y = (tensor.numpy() for tensor in workload.data(workload.steps))

    def fit() -> None:
        with contextlib.redirect_stderr(io.StringIO()):  # its progress bars
            trainer.fit(x, y, batch_size=workload.batch_size, nb_epochs=1)

    return fit
