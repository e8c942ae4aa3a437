"""Each method's gradient against its formula, written out in float64 on the same adversarial batch."""

import copy

import pytest
import torch
from torch.nn import functional as F

from ams_addon.attacks import PGD, ThreatModel
from ams_addon.methods import (
    MART,
    PGDAT,
    TRADES,
    AMSPart,
    AveragingPart,
    AWPPart,
    LabelSmoothing,
    S2OPart,
    WeightAverage,
    WeightPerturbation,
)
from ams_addon.methods.linear import LinearProbe
from ams_addon.methods.s2o import s2o_targets
from support import Net, ams_oracle, assert_gradients, gradients_of, kl, make_step, nudge, same_state, shifted


def true_class(p, y):
    return p[torch.arange(len(y)), y]


def ce(p, y):
    return -true_class(p, y).log().mean()


def boosted(q, y):
    rivals = torch.stack([max(row[k] for k in range(10) if k != label) for row, label in zip(q, y, strict=True)])
    return ce(q, y) - (1.0001 - rivals).log().mean()


def mart_kl(p, q, y):
    return 5 * ((1.0000001 - true_class(p, y)) * kl(p, q)).mean()


def s2o(z, z_adv, y):
    def side(logits):
        gram, rows = (logits.T @ logits).detach().abs(), []
        for c in range(10):
            room = [gram[c].max() - gram[c, k] if k != c else 0 for k in range(10)]
            rows.append([0.2 if k == c else 0.8 * room[k] / sum(room) for k in range(10)])
        targets = torch.tensor(rows, dtype=torch.float64)[y]
        return (torch.xlogy(targets, targets) - targets * logits.log_softmax(1)).sum(1).mean()

    return (side(z) + side(z_adv)) / 2


def smoothed_over_others(q, y):
    return -((0.8 * F.one_hot(y, 10) + 0.2 / 9 * (1 - F.one_hot(y, 10))) * q.log()).sum(1).mean()


FORMULAS = {
    "pgd": (PGDAT, [], lambda z, w, p, q, y: ce(q, y)),
    "trades": (TRADES, [], lambda z, w, p, q, y: ce(p, y) + 6 * kl(p, q).mean()),
    "mart": (MART, [], lambda z, w, p, q, y: boosted(q, y) + mart_kl(p, q, y)),
    "pgd-s2o": (PGDAT, [S2OPart(0.1)], lambda z, w, p, q, y: 0.9 * ce(q, y) + 0.1 * s2o(z, w, y)),
    "trades-s2o": (
        TRADES,
        [S2OPart()],
        lambda z, w, p, q, y: 0.7 * ce(p, y) + 0.3 * s2o(z, w, y) + 6 * kl(p, q).mean(),
    ),
    "mart-s2o": (MART, [S2OPart()], lambda z, w, p, q, y: 0.7 * boosted(q, y) + 0.3 * s2o(z, w, y) + mart_kl(p, q, y)),
    "pgd-ls": (PGDAT, [LabelSmoothing()], lambda z, w, p, q, y: smoothed_over_others(q, y)),
    "trades-s2o-ls": (
        TRADES,
        [S2OPart(), LabelSmoothing(0.1, "all")],
        lambda z, w, p, q, y: (
            0.7 * F.cross_entropy(z, y, label_smoothing=0.1) + 0.3 * s2o(z, w, y) + 6 * kl(p, q).mean()
        ),
    ),
}


def formula_loss(name, model, batch):
    z, w = model(batch.x.double()), model(shifted(batch.x, batch.y).double())
    return FORMULAS[name][2](z, w, z.softmax(1), w.softmax(1), batch.y)


@pytest.mark.parametrize("name", FORMULAS)
def test_loss_and_gradient(name):
    model = Net()
    reference = copy.deepcopy(model).double()
    step, batch = make_step(model, FORMULAS[name][0](shifted), FORMULAS[name][1])
    expected = formula_loss(name, reference, batch)
    assert step(batch).loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_gradients(model, gradients_of(expected, reference))


def test_s2o_targets_of_a_worked_example_and_of_a_degenerate_batch():
    targets = s2o_targets(torch.tensor([[2.0, 1, 0], [0, 1, -1], [1, 0, 3]]))
    torch.testing.assert_close(targets, torch.tensor([[0.2, 0.48, 0.32], [0, 0.2, 0.8], [0.35, 0.45, 0.2]]))
    torch.testing.assert_close(s2o_targets(torch.zeros(4, 3))[0], torch.tensor([0.2, 0.4, 0.4]))


@pytest.mark.parametrize("kind", [PGDAT, TRADES])
def test_the_attack_is_the_textbook_loop_in_eval_mode(kind):
    model, objective = Net(dropout=0.5), kind(PGD(ThreatModel("Linf", 0.1), 3, start="gaussian"))
    _, batch = make_step(model, objective)
    torch.manual_seed(1)
    crafted = objective.craft(batch)["x_adv"]
    assert model.training and model.norm.num_batches_tracked == 0
    torch.manual_seed(1)
    x, clean = (batch.x + 0.001 * torch.randn_like(batch.x)).clamp(0, 1), model.eval()(batch.x).softmax(1).detach()
    for _ in range(3):
        q = model(x.requires_grad_()).softmax(1)
        (gradient,) = torch.autograd.grad(ce(q, batch.y) if kind is PGDAT else kl(clean, q).sum(), x)
        x = (x.detach() + 0.025 * gradient.sign()).clamp(batch.x - 0.1, batch.x + 0.1).clamp(0, 1)
    assert ((crafted - x).abs() < 1e-6).float().mean() > 0.98


@pytest.mark.parametrize(("mode", "updates"), [("eval", 1), ("batch", 1), ("train", 4)])
def test_only_a_train_mode_attack_moves_the_running_statistics(mode, updates):
    model = Net()
    step, batch = make_step(model, PGDAT(PGD(steps=3), attack_mode=mode))
    step(batch)
    assert model.norm.num_batches_tracked == updates


@pytest.mark.parametrize("name", ["pgd", "trades", "mart"])
def test_ams_adds_its_term_on_the_adversarial_logits(name):
    model, teachers = Net(), []
    step, batch = make_step(model, FORMULAS[name][0](shifted), [AMSPart(weight=0.7, interval=1)])
    x_adv = shifted(batch.x, batch.y).double()
    for epoch in (2, 3):
        step(batch)
        step.end_epoch()
        teachers.append(copy.deepcopy(model).double().eval()(x_adv))
        step.begin_epoch(epoch)
    nudge(model)
    reference = copy.deepcopy(model).double()
    logits = reference(x_adv)
    slope = ams_oracle(logits, torch.stack(teachers), batch.y)[1]
    shares = step(batch).metrics["teacher_share"]
    assert_gradients(
        model, gradients_of(formula_loss(name, reference, batch) + 0.7 * (slope * logits).sum(), reference)
    )
    confidences = torch.stack([true_class(teacher.softmax(1), batch.y) for teacher in teachers])
    torch.testing.assert_close(shares, (confidences / confidences.sum(0)).mean(1).float())


@pytest.mark.parametrize(("base", "full"), [("pgd", "pgd"), ("trades", "trades-s2o")])
def test_awp_ascends_the_base_loss_descends_the_full_one_and_costs_one_more_pass(base, full):
    model, passes = Net(), []
    start, perturbed = copy.deepcopy(model).double(), copy.deepcopy(model).double()
    step, batch = make_step(model, FORMULAS[full][0](shifted), [AWPPart(0.05), *FORMULAS[full][1]])
    for weight, slope in zip(
        perturbed.parameters(), gradients_of(formula_loss(base, start, batch), start), strict=True
    ):
        if weight.ndim > 1:
            weight.data += 0.05 * weight.norm() * slope / slope.norm()
    descent = gradients_of(formula_loss(full, perturbed, batch), perturbed)
    model.register_forward_hook(lambda *_: passes.append(1))
    step(batch)
    for after, before, slope in zip(model.parameters(), start.parameters(), descent, strict=True):
        torch.testing.assert_close(after, (before - 0.1 * slope).float())
    assert len(passes) == 2 * model.norm.num_batches_tracked == (2 if base == "pgd" else 4)


def test_awp_waits_for_its_start_and_stays_out_of_snapshots():
    model, ams, awp = Net(), AMSPart(interval=1), AWPPart(0.5, start=0.1)
    step, batch = make_step(model, PGDAT(shifted), [ams, awp], lr=0.0)
    assert not awp.signature()
    step.begin_epoch(2)
    before = model.conv.weight.detach().clone()
    assert step(batch).loss > 1.2 * formula_loss("pgd", copy.deepcopy(model).double(), batch)
    step.end_epoch()
    torch.testing.assert_close(ams.ams.bank.teachers[1].conv.weight, before)


def test_weight_perturbation_alone_is_seen_inside_one_autocast_block():
    model, x, y = Net(batchnorm=False), torch.rand(8, 1, 8, 8), torch.arange(8)
    before = copy.deepcopy(model)
    with torch.autocast("cpu", torch.bfloat16):
        plain = F.cross_entropy(model(x), y)
        with WeightPerturbation(model, 0.5).perturbed(lambda: F.cross_entropy(model(x), y)):
            assert F.cross_entropy(model(x), y) > plain + 0.1
    torch.testing.assert_close(model.state_dict(), before.state_dict())


def test_averaging_follows_its_formula_and_takes_the_live_buffers():
    model = Net()
    average, expected = WeightAverage(model, decay=0.4, warmup_steps=2.5), None
    for n in range(1, 12):
        nudge(model)
        model(torch.rand(4, 1, 8, 8))
        average.update()
        decay = 0 if n < 2.5 else min(0.4, (1 + n - 2.5) / (10 + n - 2.5))
        weight = model.conv.weight.detach().double()
        expected = weight if decay == 0 else decay * expected + (1 - decay) * weight
    torch.testing.assert_close(average.model.conv.weight, expected.float())
    assert torch.equal(average.model.norm.running_mean, model.norm.running_mean) and not average.model.training


@pytest.mark.parametrize("averaged", [False, True])
def test_teachers_are_live_weights_unless_averaged_ones_are_asked_for(averaged):
    model, ams = Net(), AMSPart(interval=1, averaged=averaged)
    step, batch = make_step(model, PGDAT(shifted), [ams, AveragingPart(warmup=0)])
    step(batch)
    step.end_epoch()
    assert not same_state(step.evaluated_model().state_dict(), model.state_dict())
    assert same_state(
        ams.ams.bank.teachers[1].state_dict(), (step.evaluated_model() if averaged else model).state_dict()
    )


def test_a_linear_probe_moves_only_the_head_and_its_teachers_are_heads():
    model, ams = Net(), AMSPart(interval=1)
    before = copy.deepcopy(model.state_dict())
    step, batch = make_step(model, LinearProbe(PGD(steps=2)), [ams])
    for epoch in (2, 3, 4):
        result = step(batch)
        step.end_epoch()
        step.begin_epoch(epoch)
    changed = {name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])}
    assert changed == {"linear.weight", "linear.bias"} and result.terms["ams"] > 0
    assert isinstance(ams.ams.bank.teachers[1], torch.nn.Linear)
