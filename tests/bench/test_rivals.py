"""Each rival against its formula, written out independently."""

import copy
import math

import pytest
import torch
from torch.nn import functional as F

from ams_addon.attacks import PGD, ThreatModel
from ams_addon.methods import PGDAT, TRADES
from ams_bench.rivals.ewc import ElasticWeightConsolidation
from ams_bench.rivals.lwf import LearningWithoutForgetting
from ams_bench.rivals.targets import SelfAdaptiveTraining, TemporalEnsembling
from scenes import Scene
from support import gradients_of, kl


@pytest.fixture(params=[PGDAT, TRADES])
def kind(request):
    return request.param


def test_lwf_uses_only_the_latest_snapshot(kind):
    scene = Scene(kind, LearningWithoutForgetting())
    for _ in range(2):
        scene.update()
        scene.next_epoch()
    teacher = copy.deepcopy(scene.model).eval()(scene.x_adv).softmax(1).detach()
    scene.check(lambda m: scene.base(m) + 0.5 * kl(teacher, m(scene.x_adv).softmax(1)).mean())


def test_ewc(kind):
    scene = Scene(kind, ElasticWeightConsolidation(decay=0.5))
    fisher = [0] * 6
    for _ in range(2):
        scene.update()
        anchor, fisher = copy.deepcopy(scene.model).eval(), [0.5 * each for each in fisher]
        for image, label in zip(scene.x_adv, scene.y, strict=True):
            log_p = anchor(image[None]).log_softmax(1)[0, label]
            fisher = [
                f + log_p.exp().item() * g**2 / 16 for f, g in zip(fisher, gradients_of(log_p, anchor), strict=True)
            ]
        scene.next_epoch()
    scene.update()

    def formula(model):
        triples = zip(fisher, model.parameters(), anchor.parameters(), strict=True)
        return scene.base(model) + 10 * sum((f * (p - a.detach()) ** 2).sum() for f, p, a in triples)

    scene.check(formula)


def test_sat(kind):
    scene = Scene(kind, SelfAdaptiveTraining(start=0.2))
    scene.check(scene.base)
    scene.next_epoch()
    targets = F.one_hot(scene.y, 10).float()
    for _ in range(2):
        targets = 0.9 * targets + 0.1 * copy.deepcopy(scene.model)(scene.x).softmax(1).detach()

        def formula(model, t=targets, u=targets.amax(1)):  # noqa: B008
            return -(u * (t * scene.supervised(model).log_softmax(1)).sum(1)).sum() / u.sum() + scene.divergence(model)

        scene.check(formula)


def test_te(kind):
    scene = Scene(kind, TemporalEnsembling(start=0.2, full=0.6))
    scene.check(scene.base)
    ensemble = 0
    for epoch in (2, 3):
        scene.next_epoch()
        ensemble = 0.9 * ensemble + 0.1 * copy.deepcopy(scene.model).eval()(scene.x).softmax(1).detach()
        weight, target = 300 * math.exp(-5 * (1 - (epoch - 2) / 4) ** 2), ensemble / ensemble.sum(1, keepdim=True)
        scene.check(
            lambda m, w=weight, e=target: scene.base(m) + w * ((scene.supervised(m).softmax(1) - e) ** 2).mean()
        )


def test_te_joins_the_attack(kind):
    part = TemporalEnsembling(start=0, full=0, weight=3000)
    scene = Scene(kind, part, PGD(ThreatModel(eps=0.1), 1, step_size=0.01, allow_short=True))
    part.table = targets = torch.rand(16, 10).softmax(1)
    model = copy.deepcopy(scene.model).eval()
    clean = model(scene.x).softmax(1).detach()
    targets = 0.9 * targets + 0.1 * clean
    torch.manual_seed(0)
    crafted = scene.update().batch["x_adv"]
    torch.manual_seed(0)
    start = (scene.x + torch.empty_like(scene.x).uniform_(-0.1, 0.1)).clamp(0, 1).requires_grad_()
    q = model(start).softmax(1)
    loss = (6 * kl(clean, q).mean() if kind is TRADES else F.nll_loss(q.log(), scene.y)) + 3000 * (
        (q - targets) ** 2
    ).mean()
    expected = (
        (start + 0.01 * torch.autograd.grad(loss, start)[0].sign()).clamp(scene.x - 0.1, scene.x + 0.1).clamp(0, 1)
    )
    assert ((crafted - expected).abs() < 1e-6).float().mean() > 0.99
