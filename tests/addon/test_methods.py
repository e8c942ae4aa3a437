"""Each method's gradient against its formula, written out in float64 on the same adversarial batch."""

import copy

import pytest
import torch

from ams_addon import UserError
from ams_addon.attacks import PGD, ThreatModel
from ams_addon.methods import (
    PGDAT,
    TRADES,
    AMSPart,
    LinearProbe,
)
from ams_addon.methods.s2o import s2o_targets
from formulas import FORMULAS, ce, formula_loss, true_class
from support import Net, ams_oracle, assert_gradients, gradients_of, kl, make_step, nudge, shifted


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
    model, objective = Net(dropout=0.5), kind(PGD(ThreatModel("Linf", 0.1), 4, start="gaussian"))
    _, batch = make_step(model, objective)
    torch.manual_seed(1)
    crafted = objective.craft(batch)["x_adv"]
    assert model.training and model.norm.num_batches_tracked == 0
    torch.manual_seed(1)
    x, clean = (batch.x + 0.001 * torch.randn_like(batch.x)).clamp(0, 1), model.eval()(batch.x).softmax(1).detach()
    for _ in range(4):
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


@pytest.mark.parametrize("options", [{}, {"clean": True}, {"ramp": True}], ids=str)
@pytest.mark.parametrize("name", ["pgd", "trades", "mart"])
def test_ams_adds_its_term_on_the_adversarial_logits(name, options):
    model, teachers = Net(), []
    step, batch = make_step(model, FORMULAS[name][0](shifted), [AMSPart(weight=0.7, interval=1, **options)])
    x_adv = shifted(batch.x, batch.y).double()
    shown = batch.x.double() if "clean" in options else x_adv
    weight = 0.7 * 3 / 10 if "ramp" in options else 0.7  # in the third of ten epochs
    for epoch in (2, 3):
        step(batch)
        step.end_epoch()
        teachers.append(copy.deepcopy(model).double().eval()(shown))
        step.begin_epoch(epoch)
    nudge(model)
    reference = copy.deepcopy(model).double()
    logits = reference(x_adv)
    slope = ams_oracle(logits, torch.stack(teachers), batch.y)[1]
    shares = step(batch).metrics["teacher_share"]
    assert_gradients(
        model, gradients_of(formula_loss(name, reference, batch) + weight * (slope * logits).sum(), reference)
    )
    confidences = torch.stack([true_class(teacher.softmax(1), batch.y) for teacher in teachers])
    torch.testing.assert_close(shares, (confidences / confidences.sum(0)).mean(1).float())


def test_teachers_of_a_linear_probe_have_no_clean_image_to_see():
    step, batch = make_step(Net(), LinearProbe(PGD(steps=2)), [AMSPart(interval=1, clean=True)])
    with pytest.raises(UserError, match="cannot see the clean image under linear"):
        step(batch)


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
