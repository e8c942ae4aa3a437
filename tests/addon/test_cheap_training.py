"""N-FGSM, LIET, the growing radius and Muon, against their formulas."""

import copy
import math

import pytest
import torch
from scipy.spatial.distance import jensenshannon
from torch import nn
from torch.nn import functional as F

from ams_addon.attacks import NFGSM, PGD, ThreatModel
from ams_addon.methods import LIET, PGDAT, TRADES, AveragingPart, GeneralisedCrossEntropy, RadiusRamp
from ams_addon.training import Acceleration, Batches, Muon, Part, Pool, Trainer
from support import Net, digits

X, Y = digits(200)
THREAT = ThreatModel("Linf", 0.1)


class Spy(Part):
    def setup(self):
        self.results = []

    def commit(self, result):
        self.results.append((self.step.epoch, result))


def steps_of(objective, *parts, model=None, lr=0.05, epochs=4):
    model, spy = model or Net(), Spy()
    options = {"batches": Batches(Pool(X, Y), 100), "epochs": epochs, "acceleration": Acceleration(), "recover": False}
    Trainer(model, objective, [*parts, spy], optimizer=torch.optim.SGD(model.parameters(), lr), **options).fit()
    return spy.results


def test_nfgsm_is_noise_and_one_unprojected_step():
    model = Net().eval()
    torch.manual_seed(1)
    noisy = (X + torch.empty_like(X).uniform_(-0.2, 0.2)).clamp(0, 1).requires_grad_()
    (gradient,) = torch.autograd.grad(F.cross_entropy(model(noisy), Y), noisy)
    torch.manual_seed(1)
    x_adv = NFGSM(THREAT)(model, X, Y)
    assert ((x_adv - (noisy + 0.1 * gradient.sign()).clamp(0, 1)).abs() < 1e-6).float().mean() > 0.999
    assert 0.29 < (x_adv - X).abs().max() <= 0.3 + 1e-6


def test_liet_starts_from_the_labels_pattern_and_weighs_the_divergence_by_epoch():
    model = Net()
    grey = torch.full((10, 1, 8, 8), 0.5, requires_grad=True)
    (gradient,) = torch.autograd.grad(F.cross_entropy(copy.deepcopy(model).eval()(grey), torch.arange(10)), grey)
    objective = LIET(PGD(THREAT, steps=1, start="clean"), weight=40)
    (_, first), *_, (_, last) = steps_of(objective, model=model, lr=0)

    batch = first.batch
    inner = (batch.x > 0.1) & (batch.x < 0.9)
    agreement = ((batch["x_start"] - batch.x) * gradient.sign()[batch.y])[inner]
    share = max(((agreement - sign * 0.1).abs() < 1e-6).float().mean() for sign in (1, -1))
    assert 0.45 < share < 0.95 and THREAT.contains(batch["x_adv"], batch.x).all()
    for result, weight in ((first, 10), (last, 40)):
        start, adversarial = (model.train()(result.batch[name]).softmax(1).detach() for name in ("x_start", "x_adv"))
        expected = weight * (jensenshannon(start.double(), adversarial.double(), axis=1) ** 2).mean()
        assert result.terms["js"].item() == pytest.approx(expected, rel=0.01)


def test_the_radius_grows_by_epoch():
    objective = TRADES(PGD(THREAT, steps=2, step_size=0.1, start="gaussian"))
    results = steps_of(objective, RadiusRamp(length=0.75, peak=1.5))
    radii = {epoch: (result.batch["x_adv"] - result.batch.x).abs().max().item() for epoch, result in results}
    assert radii == pytest.approx({1: 0.05, 2: 0.1, 3: 0.15, 4: 0.15}, abs=1e-6)
    assert objective.threat == THREAT


@pytest.mark.parametrize("shape", [(16, 8, 3, 3), (32, 1, 3, 3), (8, 4, 5)])
def test_muon_steps_along_the_gradients_singular_vectors_and_keeps_the_norm(shape, bf16):
    weight = nn.Parameter(torch.randn(shape))
    before, weight.grad = weight.detach().clone(), torch.randn(shape)
    Muon([weight], lr=0.01).step()
    left, _, right = torch.linalg.svd(weight.grad.flatten(1), full_matrices=False)
    step = (before - weight.detach()).flatten(1)
    assert F.cosine_similarity(step.flatten(), (left @ right).flatten(), dim=0) > 0.95
    assert step.norm() / before.norm() == pytest.approx(0.01 * math.sqrt(len(right) / shape[0]), rel=0.3)
    assert weight.norm().item() == pytest.approx(before.norm().item())


def test_muon_is_adamw_for_the_rest_and_resumes():
    ours, theirs = (nn.Linear(4, 3) for _ in "12")
    theirs.load_state_dict(ours.state_dict())
    reference = torch.optim.AdamW(theirs.parameters(), 0.02, weight_decay=0.1)
    state = None
    for x in torch.randn(5, 8, 4):
        muon = Muon(ours.parameters(), lr=0.1, other_rate=0.2, weight_decay=0.1)
        muon.load_state_dict(state or muon.state_dict())
        for model, optimizer in ((ours, muon), (theirs, reference)):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
        state = muon.state_dict()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_generalised_cross_entropy_rises_to_its_power():
    results = steps_of(PGDAT(PGD(THREAT, 1)), GeneralisedCrossEntropy(power=0.8))
    for number, (_, result) in enumerate(results, start=1):
        q = 0.8 * number / 8
        p = result.outputs["logits_adv"].double().softmax(1)[torch.arange(100), result.batch.y]
        assert result.terms["ce"].item() == pytest.approx((1 + 2 * q) * ((1 - p**q) / q).mean().item(), rel=1e-5)


@pytest.mark.parametrize(("epochs", "decay"), [(1, 0), (20, 0.9), (200, 0.99)])
def test_an_averaging_window_is_a_fraction_of_the_run(epochs, decay):
    part = AveragingPart(window=0.25)
    model = Net()
    options = {"optimizer": torch.optim.SGD(model.parameters(), 0.1), "batches": Batches(Pool(X, Y), 100)}
    Trainer(model, PGDAT(PGD(THREAT)), [part], epochs=epochs, **options)
    assert part.average.decay == pytest.approx(decay)
