from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ams_addon import UserError
from ams_addon.attacks import PGD, ThreatModel
from ams_addon.attacks.losses import carlini_wagner
from ams_addon.methods import PGDAT, TRADES, AWPPart, LabelSmoothing, WeightAverage
from ams_addon.training import Acceleration, Schedule
from support import Net, digits, kl, make_step

X, Y = digits(32)


@pytest.mark.parametrize("norm", ["Linf", "L2"])
@pytest.mark.parametrize("scale", [1.0, 1e-30])
def test_the_optimum_of_a_linear_loss_is_reached_however_small_its_gradient(norm, scale):
    x, slope = torch.full((4, 20), 0.5), torch.randn(4, 20)
    x_adv = PGD(ThreatModel(norm, 0.1), steps=200).maximise(lambda point: (scale * slope * point).sum(1), x)
    best = slope.sign() if norm == "Linf" else slope / slope.norm(dim=1, keepdim=True)
    torch.testing.assert_close(x_adv, x + 0.1 * best, atol=1e-5, rtol=0)


@given(
    st.sampled_from(["Linf", "L2"]), st.floats(0, 0.4), st.sampled_from(["uniform", "gaussian", "clean"]), st.booleans()
)
def test_perturbations_are_float32_and_inside_the_ball_and_the_bounds(norm, eps, start, bf16):
    model = Net()
    with Acceleration(bf16=bf16, channels_last=bf16).engine(model).for_attack() as frozen:
        x_adv = PGD(ThreatModel(norm, eps), 3, start=start)(frozen, X, Y, carlini_wagner)
    lengths = (x_adv.double() - X.double()).flatten(1).norm(p=2 if norm == "L2" else torch.inf, dim=1)
    assert x_adv.dtype == torch.float32 and lengths.max() <= eps + 1e-6 and 0 <= x_adv.min() <= x_adv.max() <= 1
    assert model.training and all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("norm", ["Linf", "L2"])
@pytest.mark.parametrize("slope", [0.0, torch.nan])
def test_zero_and_nan_gradients_do_not_poison_the_batch(norm, slope):
    threat = ThreatModel(norm, 0.1)
    slopes = torch.ones_like(X).index_fill(0, torch.arange(8), slope)
    assert threat.contains(PGD(threat, 3).maximise(lambda point: (slopes * point).sum(), X), X).all()


@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_the_half_precision_trades_attack_is_as_strong_as_the_float32_one(norm):
    model, strengths = Net().eval(), []
    for bf16 in (False, True):
        objective = TRADES(PGD(ThreatModel(norm, 0.1), start="gaussian"))
        _, batch = make_step(model, objective, count=256, acceleration=Acceleration(bf16=bf16))
        x_adv = objective.craft(batch)["x_adv"]
        strengths.append(kl(model.eval()(batch.x).softmax(1), model(x_adv).softmax(1)).mean().item())
    assert strengths[1] > 0.9 * strengths[0]


def test_the_twin_follows_the_model_and_gives_its_input_gradient():
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(144, 10))
    engine, x = Acceleration(bf16=True).engine(model), X.clone().requires_grad_()
    for _ in range(2):
        nn.init.normal_(model[1].weight)
        model.train()(3 * X)
        with engine.for_attack() as frozen:
            (gradient,) = torch.autograd.grad(frozen(x)[:, 0].sum(), x)
        torch.testing.assert_close(gradient, torch.autograd.grad(model.eval()(x)[:, 0].sum(), x)[0], atol=0.01, rtol=0)


def test_radii_and_ranges_in_the_wrong_unit_are_refused():
    assert ThreatModel("linf", "8/255") == ThreatModel("Linf", 8 / 255)
    with pytest.raises(UserError, match="8/255"):
        ThreatModel("Linf", 8)
    with pytest.raises(UserError, match="128/255"):
        ThreatModel("L2", 128).check_inputs(X)
    with pytest.raises(UserError, match="normalise inside the model"):
        ThreatModel().check_inputs((X - 0.5) / 0.25)
    with pytest.raises(UserError, match="NaN"):
        ThreatModel().check_inputs(X * torch.nan)
    ThreatModel().check_inputs(X * (1 + 1e-7))
    ThreatModel("Linf", 8, bounds=(0, 255)).check_inputs(255 * X)


def test_pgd_refuses_inputs_that_it_would_clamp_and_takes_their_own_bounds():
    normalised = (X - 0.5) / 0.25
    with pytest.raises(UserError, match="outside"):
        PGD()(Net(), normalised, Y)
    moved = PGD(ThreatModel(eps=0.1, bounds=None))(Net(), normalised, Y) - normalised
    assert moved.abs().max().item() == pytest.approx(0.1, abs=1e-6)


@pytest.mark.parametrize("start", ["uniform", "gaussian", "clean"])
@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_the_default_step_lets_any_number_of_steps_reach_the_radius(norm, start):
    threat, x = ThreatModel(norm, 0.1), torch.full((200, 20), 0.5)
    for steps in (1, 2, 10):
        assert threat.size(PGD(threat, steps, start=start).maximise(torch.sum, x) - x).max() > 0.097


def test_pgd_works_in_inference_mode_and_on_an_output_with_logits():
    model = Net().eval()
    torch.manual_seed(0)
    expected = PGD()(model, X, Y)
    torch.manual_seed(0)
    with torch.inference_mode():
        assert torch.equal(PGD()(lambda x: SimpleNamespace(logits=model(x)), X.clone(), Y.clone()), expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Schedule("cosin"), "Did you mean 'cosine'"),
        (lambda: PGD(start="gausian"), "Did you mean 'gaussian'"),
        (lambda: PGDAT(PGD(), attack_mode="evl"), "Did you mean 'eval'"),
        (lambda: LabelSmoothing(over="al"), "Did you mean 'all'"),
        (lambda: Schedule(milestones=(100, 150)), "fraction of the run"),
        (lambda: AWPPart(start=10), "fraction of the run"),
        (lambda: TRADES(PGD(), beta=-1), "beta"),
        (lambda: WeightAverage(Net(), decay=999), "decay"),
        (lambda: PGD(steps=2, step_size=1 / 255), "cover 25% of the radius"),
    ],
)
def test_options_are_checked_in_python_as_on_the_command_line(build, message):
    with pytest.raises(UserError, match=message):
        build()
