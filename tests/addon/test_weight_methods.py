"""The methods that act on the weights: AWP and averaging."""

import copy

import pytest
import torch
from torch.nn import functional as F

from ams_addon.methods import (
    PGDAT,
    AMSPart,
    AveragingPart,
    AWPPart,
    WeightAverage,
    WeightPerturbation,
)
from formulas import FORMULAS, formula_loss
from support import Net, gradients_of, make_step, nudge, same_state, shifted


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
    assert not awp.active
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
