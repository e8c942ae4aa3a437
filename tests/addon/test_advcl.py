import copy
import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from ams_addon import UserError
from ams_addon.attacks import PGD, ThreatModel
from ams_addon.methods import AMSPart
from ams_addon.methods.advcl import (
    AdvCL,
    Branch,
    ContrastiveModel,
    contrastive_loss,
    from_tribn,
    high_frequencies,
    to_tribn,
    use_branch,
)
from support import Net, ams_oracle, make_step, nudge


def contrast_oracle(views):
    vectors = [(image, v / v.norm()) for view in views for image, v in enumerate(view.double())]
    total = 0
    for a, (image, anchor) in enumerate(vectors):
        others = [(owner, torch.exp(anchor @ v / 0.5)) for b, (owner, v) in enumerate(vectors) if b != a]
        denominator = sum(score for _, score in others)
        total = total - sum((score / denominator).log() for owner, score in others if owner == image) / (len(views) - 1)
    return 0.5 / 0.07 * total / len(vectors)


@pytest.mark.parametrize("count", [2, 4])
def test_the_contrastive_loss_and_its_gradient(count):
    views = [torch.randn(5, 7, requires_grad=True) for _ in range(count)]
    ours, expected = contrastive_loss(views), contrast_oracle(views)
    assert ours.item() == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(torch.autograd.grad(ours, views), torch.autograd.grad(expected, views))


@pytest.mark.parametrize("shape", [(32, 32), (17, 21)])
def test_the_frequency_split(shape):
    x = torch.rand(2, 3, *shape)
    u, v = np.meshgrid(*(np.fft.fftfreq(side, 1 / side).round() for side in shape), indexing="ij")
    low = u**2 + v**2 < 64
    assert low.sum() == 193
    np.testing.assert_allclose(high_frequencies(x), np.fft.ifft2(np.fft.fft2(x.numpy()) * ~low).real, atol=1e-5)


@pytest.mark.parametrize("branch", list(Branch))
def test_conversion_back_gives_the_chosen_branchs_outputs(branch):
    model, x = to_tribn(Net()), torch.rand(6, 1, 8, 8)
    nudge(model)
    for each in Branch:
        use_branch(model, each)
        model(x * (1 + each))
    use_branch(model.eval(), branch)
    plain = Net().eval()
    plain.load_state_dict(from_tribn(model, branch).state_dict())
    assert torch.equal(plain(x), model(x))
    with pytest.raises(UserError, match="BatchNorm"):
        to_tribn(Net(batchnorm=False))


def pretraining_step(parts=()):
    labels = torch.stack([torch.arange(16) % 2, torch.arange(16) % 5], dim=1)
    labels[0, 1] = -1
    model = ContrastiveModel(Net(), 96, (2, 5))
    return model, labels, *make_step(model, AdvCL(PGD(ThreatModel(eps=0.1), 2), labels, radius=2), parts)


def test_each_branch_sees_only_its_own_views_and_the_loss_is_the_specified_one():
    model, labels, step, batch = pretraining_step()
    before = copy.deepcopy(model)
    result = step(batch)
    views = result.batch
    for branch, names in zip(Branch, (["x_1", "x_2", "x_high"], ["x_contrastive"], ["x_adv"]), strict=True):
        norm = torch.nn.BatchNorm2d(6)
        for name in names:
            norm(before.network.conv(views[name]))
        torch.testing.assert_close(model.network.norm.branches[branch].running_var, norm.running_var)
    projections = [before(views["x_contrastive"], 1), *(before(views[name], 0) for name in ("x_1", "x_2", "x_high"))]
    heads = before(views["x_adv"], 2).split((2, 5), dim=1)
    clusters = sum(F.cross_entropy(head, labels[:, k], ignore_index=-1) for k, head in enumerate(heads)) / 2
    assert result.loss.item() == pytest.approx((contrast_oracle(projections) + 0.2 * clusters).item(), rel=1e-5)
    assert 0.1 < (views["x_adv"] - views["x_contrastive"]).abs().max() <= 0.2 + 1e-6


def test_both_attacks_raise_their_own_loss():
    _, _, step, batch = pretraining_step()
    step.objective.prepare(batch)
    terms = []
    for steps in (0, 5):
        step.objective.attack = PGD(ThreatModel(eps=0.1), steps)
        torch.manual_seed(0)
        terms.append(step.compute(batch)[0].terms)
    assert all(terms[1][name] > terms[0][name] for name in ("contrastive", "cluster"))


def test_ams_distils_each_cluster_head_separately():
    model, labels, step, batch = pretraining_step([AMSPart(interval=1)])
    teachers = []
    for epoch in (2, 3):
        step(batch)
        step.end_epoch()
        teachers.append(copy.deepcopy(model).eval())
        step.begin_epoch(epoch)
    result = step(batch)
    student, taught = result.outputs["logits_adv"], torch.stack([each(result.batch["x_adv"], 2) for each in teachers])
    heads = [
        ams_oracle(student[:, :2], taught[..., :2], labels[:, 0]),
        ams_oracle(student[1:, 2:], taught[:, 1:, 2:], labels[1:, 1]),
    ]
    assert result.terms["ams"].item() == pytest.approx(0.2 * 0.5 * math.fsum(value for value, _ in heads) / 2, rel=1e-4)
