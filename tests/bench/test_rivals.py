"""Each rival against its formula, written out independently."""

import copy
import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from ams_addon.attacks import PGD, ThreatModel
from ams_addon.methods import PGDAT, TRADES
from ams_bench.rivals.dgc import GradientCalibration
from ams_bench.rivals.ewc import ElasticWeightConsolidation
from ams_bench.rivals.gcr import GradientCoresetReplay, match_gradient
from ams_bench.rivals.lwf import LearningWithoutForgetting
from ams_bench.rivals.replay import DarkExperienceReplay, ExperienceReplay
from ams_bench.rivals.reservoir import Reservoir
from ams_bench.rivals.targets import SelfAdaptiveTraining, TemporalEnsembling
from support import Net, assert_gradients, gradients_of, kl, make_step, shifted


@pytest.fixture(params=[PGDAT, TRADES])
def kind(request):
    return request.param


class Scene:
    """A step on one batch. `before` lists the model as it was before each update."""

    def __init__(self, kind, part, attack=shifted, **options):
        self.kind, self.model, self.before = kind, Net(), []
        self.step, self.batch = make_step(self.model, kind(attack), [part], **options)
        self.x, self.y = self.batch.x, self.batch.y
        self.x_adv = shifted(self.x, self.y)
        self.stored = self.x_adv.half().float()

    def update(self):
        self.before.append(copy.deepcopy(self.model))
        return self.step(self.batch)

    def next_epoch(self):
        self.step.end_epoch()
        self.step.begin_epoch(self.step.epoch + 1)

    def divergence(self, model):
        return 6 * kl(model(self.x).softmax(1), model(self.x_adv).softmax(1)).mean() if self.kind is TRADES else 0

    def supervised(self, model):
        return model(self.x if self.kind is TRADES else self.x_adv)

    def base(self, model):
        return F.cross_entropy(self.supervised(model), self.y) + self.divergence(model)

    def check(self, formula):
        self.update()
        assert_gradients(self.model, gradients_of(formula(self.before[-1]), self.before[-1]))


def test_er(kind):
    scene = Scene(kind, ExperienceReplay(capacity=100))
    scene.check(scene.base)
    scene.check(lambda m: (scene.base(m) + F.cross_entropy(m(scene.stored), scene.y)) / 2)


def test_der(kind):
    scene = Scene(kind, DarkExperienceReplay(capacity=100))
    scene.update()
    old = scene.before[0](scene.x_adv).detach()
    scene.check(lambda m: scene.base(m) + 0.3 * ((m(scene.stored) - old) ** 2).mean())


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
    scene = Scene(kind, part, PGD(ThreatModel(eps=0.1), 1, step_size=0.01))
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


def test_dgc(kind):
    scene = Scene(kind, GradientCalibration(capacity=100, weight=0.3, period=2))

    def slope(model):
        frozen = copy.deepcopy(model).eval()
        return gradients_of(F.cross_entropy(frozen(scene.stored), scene.y), frozen)

    scene.check(scene.base)
    at_anchor = estimate = slope(scene.model)
    scene.next_epoch()
    drift = [0] * 6
    for step in (1, 2):
        scene.update()
        model = scene.before[-1]
        replay = gradients_of((scene.base(model) + F.cross_entropy(model(scene.stored), scene.y)) / 2, model)
        model.norm.running_mean, model.norm.running_var = scene.model.norm.running_mean, scene.model.norm.running_var
        drift = [r + a - b for r, a, b in zip(drift, slope(model), at_anchor, strict=True)]
        if step == 2:
            estimate = [mu + r / 2 for mu, r in zip(estimate, drift, strict=True)]
        assert_gradients(scene.model, [g + 0.3 * mu for g, mu in zip(replay, estimate, strict=True)])


def test_gcr_replays_what_was_right_and_shares_its_capacity_between_stages(kind):
    part = GradientCoresetReplay(capacity=12, picks=2)
    scene = Scene(kind, part, lr=0.5)
    for stage in (1, 2):
        for _ in range(25):
            scene.update()
        scene.next_epoch()
        assert part.coreset["stage"].bincount().tolist() == [12 // stage] * stage
    assert torch.equal(part.coreset["z"].argmax(1), part.coreset["y"])
    part.coreset["weight"] = weights = torch.rand(12)
    x, y, z = part.coreset["x"].float(), part.coreset["y"], part.coreset["z"]

    def formula(model):
        losses = 0.1 * ((model(x) - z) ** 2).mean(1) + 0.5 * F.cross_entropy(model(x), y, reduction="none")
        return scene.base(model) + (weights * losses).sum() / weights.sum()

    scene.check(formula)


def test_gcrs_pursuit_matches_one_on_explicit_gradients(kind):
    part = GradientCoresetReplay(capacity=10)
    scene = Scene(kind, part)
    examples = {"x": scene.stored, "y": scene.y, "z": torch.randn(16, 10), "weight": torch.rand(16) + 0.5}
    rows, model = [], copy.deepcopy(scene.model).eval().double()
    for x, y, z, weight in zip(*examples.values(), strict=True):
        logits = model(x[None].double())
        loss = weight * (0.5 * F.cross_entropy(logits, y[None]) + 0.1 * ((logits - z) ** 2).mean())
        rows.append(torch.cat([g.flatten() for g in gradients_of(loss, model.linear)]).numpy())
    gradients, chosen = np.array(rows), []
    residual = total = gradients.sum(0)
    for _ in range(6):
        if (best := (gradients @ residual).argmax()) in chosen:
            break
        chosen.append(best)
        while (
            weights := np.linalg.solve(
                gradients[chosen] @ gradients[chosen].T + 0.5 * np.eye(len(chosen)), gradients[chosen] @ total
            )
        ).min() < 0:
            del chosen[weights.argmin()]
        residual = total - weights @ gradients[chosen]
    ours = match_gradient(*part._gradient_factors(examples), picks=6)
    assert ours[0] == chosen and len(chosen) > 2
    np.testing.assert_allclose(ours[1], weights, rtol=1e-4)


def test_a_reservoir_grows_as_it_fills_and_keeps_a_uniform_sample():
    huge = Reservoir(10**12, seed=0)
    huge.offer({"y": torch.arange(8)})
    assert sorted(huge.sample(100)["y"].tolist()) == list(range(8))
    counts = torch.zeros(60)
    for seed in range(600):
        reservoir = Reservoir(15, seed)
        for chunk in torch.arange(60).split(10):
            reservoir.offer({"y": chunk})
        counts[reservoir.contents()["y"]] += 1
    assert counts.sum() == 600 * 15 and (counts - 150).abs().max() < 4 * math.sqrt(600 * 0.25 * 0.75)
