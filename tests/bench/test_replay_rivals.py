"""Each rival that replays examples against its formula, written out independently."""

import copy
import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from ams_addon.methods import PGDAT, TRADES
from ams_bench.rivals.dgc import GradientCalibration
from ams_bench.rivals.gcr import GradientCoresetReplay, match_gradient
from ams_bench.rivals.replay import DarkExperienceReplay, ExperienceReplay
from ams_bench.rivals.reservoir import Reservoir
from scenes import Scene
from support import assert_gradients, gradients_of


@pytest.fixture(params=[PGDAT, TRADES])
def kind(request):
    return request.param


def test_er(kind):
    scene = Scene(kind, ExperienceReplay(capacity=100))
    scene.check(scene.base)
    scene.check(lambda m: (scene.base(m) + F.cross_entropy(m(scene.stored), scene.y)) / 2)


def test_der(kind):
    scene = Scene(kind, DarkExperienceReplay(capacity=100))
    scene.update()
    old = scene.before[0](scene.x_adv).detach()
    scene.check(lambda m: scene.base(m) + 0.3 * ((m(scene.stored) - old) ** 2).mean())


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
