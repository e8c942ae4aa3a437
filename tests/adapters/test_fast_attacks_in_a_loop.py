"""`PGD(...).on(model)` and `wrap_attack(..., fast=True)`, against stock torchattacks."""

import copy

import pytest
import torch
import torchattacks
from torch import nn
from torch.nn import functional as F

from ams_adapters.torchattacks import wrap_attack
from ams_addon import UserError
from ams_addon.attacks import NFGSM, PGD, ThreatModel
from support import Net, digits, same_state

X, Y = digits(100)
EPS = 0.1
FAST = {
    "ours": lambda model: PGD(ThreatModel("Linf", EPS), steps=5, step_size=0.03, start="clean").on(model),
    "theirs": lambda model: wrap_attack(torchattacks.PGD(model, EPS, 0.03, 5, random_start=False), fast=True),
}


def loss_of(model, x):
    return F.cross_entropy(copy.deepcopy(model).eval()(x), Y).item()


@pytest.mark.parametrize("kind", FAST)
def test_it_follows_the_weights_and_is_as_strong_as_stock(kind, bf16):
    model = Net(dropout=0.5)
    attack, optimizer = FAST[kind](model), torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for _ in range(30):
        loss = F.cross_entropy(model(attack(X, Y)), Y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    ours, stock = attack(X, Y), torchattacks.PGD(model, EPS, 0.03, 5, random_start=False)(X, Y)
    rise = loss_of(model, stock) - loss_of(model, X)
    assert rise > 0.2 and loss_of(model, ours) == pytest.approx(loss_of(model, stock), abs=0.02 * rise)
    assert ThreatModel("Linf", EPS).contains(ours, X).all()


@pytest.mark.parametrize("kind", FAST)
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_it_leaves_the_model_as_it_was(kind, context, bf16):
    model = nn.Sequential(nn.Conv2d(3, 1, 3, padding=1), Net())
    model[1].norm.eval()
    before, modes = copy.deepcopy(model.state_dict()), [module.training for module in model.modules()]
    with context():
        x_adv = FAST[kind](model)(X.repeat(1, 3, 1, 1), Y.clone())
    assert x_adv.dtype == torch.float32 and x_adv.is_contiguous() and not x_adv.requires_grad
    assert same_state(model.state_dict(), before) and [module.training for module in model.modules()] == modes
    assert all(each.grad is None and each.requires_grad and each.is_contiguous() for each in model.parameters())


@pytest.mark.parametrize("name", ["PGDL2", "TPGD", "MIFGSM"])
def test_other_attacks_of_the_library_run_on_the_copy_with_their_normalisation(name, bf16):
    model, x = nn.Sequential(nn.Conv2d(3, 1, 1), Net()), (X.repeat(1, 3, 1, 1) - 0.5) / 0.25
    attack = getattr(torchattacks, name)(model)
    attack.set_normalization_used([0.5] * 3, [0.25] * 3)
    moves = (wrap_attack(attack, fast=True)(x, Y) - x).flatten(1) * 0.25
    assert moves.norm(p=2 if name == "PGDL2" else torch.inf, dim=1).max().item() == pytest.approx(attack.eps, rel=0.01)
    assert attack.model is model


def test_what_it_cannot_do_is_said(caplog):
    with pytest.raises(UserError, match=r"PGD\(threat\).on\(model\)"):
        wrap_attack(lambda x, y: x, Net(), fast=True)
    with pytest.raises(UserError, match="outside"):
        NFGSM().on(Net())(X - 0.5, Y)
    attack = torchattacks.PGD(Net())
    attack.set_model_training_mode(model_training=True, batchnorm_training=True)
    wrap_attack(attack, fast=True)(X, Y)
    assert "does not cover an attack in training mode" in caplog.text
