"""Models, data and float64 oracles that the tests share. The oracles use nothing from the package."""

import numpy as np
import pytest
import torch
from torch import nn

from ams_addon.training import Acceleration, Batch, Batches, Pool, Step


def slow(*values):
    """A case of a parametrised test that only `.ci/full` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def digits(count):
    from sklearn.datasets import load_digits

    data = load_digits()
    return torch.tensor(data.images[:count, None] / 16, dtype=torch.float32), torch.tensor(data.target[:count])


class Net(nn.Module):
    """For 8×8 grey images."""

    def __init__(self, classes=10, batchnorm=True, dropout=0.0):
        super().__init__()
        self.conv = nn.Conv2d(1, 6, 3, padding=1)
        self.norm = nn.BatchNorm2d(6) if batchnorm else nn.Identity()
        self.dropout = nn.Dropout(dropout)
        self.linear = nn.Linear(6 * 16, classes)

    def features(self, x):
        return nn.functional.avg_pool2d(torch.tanh(self.norm(self.conv(x))), 2).flatten(1)

    def classifier(self):
        return self.linear

    def forward(self, x):
        return self.linear(self.dropout(self.features(x)))


def nudge(model, size=0.1):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(size * torch.randn_like(parameter))


def same_state(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def ams_oracle(student, teachers, labels, reweight=True):
    """Eq. 7-8 sample by sample, in plain probabilities: the mean loss and its gradient for the student's logits."""
    student, teachers = student.detach().double().numpy(), teachers.detach().double().numpy()
    losses, gradients = [], []
    for i, label in enumerate(labels.tolist()):
        p = np.exp(student[i]) / np.exp(student[i]).sum()
        qs = [np.exp(teacher[i]) / np.exp(teacher[i]).sum() for teacher in teachers]
        weights = np.array([q[label] if reweight else 1.0 for q in qs])
        weights /= weights.sum()
        losses.append(sum(w * (q * np.log(q / p)).sum() for w, q in zip(weights, qs, strict=True)))
        gradients.append(p - sum(w * q for w, q in zip(weights, qs, strict=True)))
    return float(np.mean(losses)), torch.tensor(np.array(gradients) / len(losses))


def kl(p, q):
    return (p * (p.log() - q.log())).sum(1)


def make_step(model, objective, parts=(), *, lr=0.1, epochs=10, count=16, acceleration=None):
    """A step over `count` digits in one batch, at the start of its first epoch, and that batch."""
    x, y = digits(count)
    x = x.to(next(model.parameters()).dtype)
    step = Step(
        model,
        objective,
        parts,
        torch.optim.SGD(model.parameters(), lr=lr),
        batches=Batches(Pool(x, y), count),
        batch_size=count,
        epochs=epochs,
        acceleration=acceleration or Acceleration(),
    )
    step.begin_epoch(1)
    return step, Batch(x, y, torch.arange(count))


def shifted(x, y):
    """A deterministic stand-in for an attack, so that an oracle can be given the same adversarial batch."""
    return (x + 0.05 * torch.sin(37 * x + y.view(-1, 1, 1, 1))).clamp(0, 1)


def gradients_of(loss, model):
    return torch.autograd.grad(loss, list(model.parameters()))


def assert_gradients(model, expected, tolerance=1e-5):
    for parameter, gradient in zip(model.parameters(), expected, strict=True):
        torch.testing.assert_close(parameter.grad.double(), gradient.double(), rtol=1e-4, atol=tolerance)


def quick_config(recipe, data, *assignments):
    from ams_bench.recipes.pieces import read_recipe
    from ams_bench.training.configuring import configure

    small = [f"data={data}", "epochs=2", "batch_size=60", "eps=0.05", "accelerate=false"]
    if not recipe.endswith(("slf", "alf", "aff", "alf-ams", "aff-ams")):
        small += ["model=small", "pretrained=false"]
    if not recipe.endswith("slf"):
        small += ["attack.steps=1"]
    return configure(read_recipe(recipe, [*small, *assignments]))


needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="only in `.ci/full oldest`")


def force_bf16(monkeypatch, available):
    """Make the default path that of a CPU with, or without, bf16 instructions."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: available)
