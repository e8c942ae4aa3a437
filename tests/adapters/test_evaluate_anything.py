"""Any model that classifies a batch can be evaluated, on data in any usual form."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ams_adapters.robustbench import Evaluation, compare, evaluate
from ams_addon import UserError
from problems import Masks, linear_problem
from support import digits


class Views(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3))
        self.linear = nn.Linear(64, 10)

    def forward(self, x):
        return self.linear(self.features(x).view(len(x), -1))


def test_a_model_that_calls_view(bf16):
    model, x = Views(), digits(20)[0]
    result = evaluate(model, (x, model(x).argmax(1)), eps=0.3, attacks=["pgd5", "fast"])
    assert result.accuracy["clean"] == 1 and result.accuracy["fast"] <= result.accuracy["pgd5"] < 1


@pytest.mark.parametrize("shape", [(1, 4, 16), (64,), (4, 16), (1, 4, 4, 4)])
@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_inputs_of_any_shape_give_the_closed_form(norm, shape):
    model, x, y, eps, robust = linear_problem(2, norm, 8)
    result = evaluate(model, (x.reshape(-1, *shape), y), norm, eps, ["pgd20", "autoattack"])
    assert np.array_equal(result.survivors, robust) and not result.findings


def test_a_loader_a_tuple_output_and_other_bounds_give_the_closed_form():
    model, x, y, eps, robust = linear_problem(10, "Linf")
    scaled = Masks(model, lambda inner, wide: (None, inner((wide + 5) / 10)))
    loader = DataLoader(TensorDataset(10 * x - 5, y), batch_size=7)
    with pytest.raises(UserError, match="select=0"):
        evaluate(scaled, loader, eps=10 * eps, bounds=None)
    for bounds in (None, (-5, 5)):
        result = evaluate(scaled, loader, eps=10 * eps, attacks=["fast"], bounds=bounds, select=1)
        assert np.array_equal(result.survivors, robust)


class Sharpened(Masks):
    shift = 0.0

    def forward(self, x):
        return self.model(x) + self.shift * torch.eye(10)[0]


def test_stored_chunks_are_keyed_on_what_the_model_computes(tmp_path):
    inner, x, y, eps, _ = linear_problem(10, "Linf", 100)
    model, options = Sharpened(inner, None), {"eps": eps / 2, "attacks": ["cw20"]}
    data = (x[y != 0], y[y != 0])  # so no image changes its class, and the chunks hold the same ones
    before = evaluate(model, data, **options, resume_from=tmp_path)
    model.shift = -10.0
    cached, fresh = (evaluate(model, data, **options, resume_from=folder) for folder in (tmp_path, None))
    assert np.array_equal(cached.survivors, fresh.survivors) and fresh.worst_case > before.worst_case


def test_compare_gives_the_paired_difference_and_refuses_what_is_not_paired():
    model, x, y, eps, _ = linear_problem(10, "Linf", 200)
    blurred = Masks(model, lambda inner, images: inner(images) + 0.05 * torch.eye(10)[0])
    first, second = (evaluate(each, (x, y), eps=eps / 3, attacks=["cw20"]) for each in (model, blurred))
    result = compare(first, second)
    assert result.difference == pytest.approx(second.worst_case - first.worst_case) and result.difference
    assert result.interval[0] < result.difference < result.interval[1] and "cw20" in str(result)
    assert compare([first, second], [second, first]).difference == pytest.approx(0)
    for other, message in (
        (evaluate(model, (x.flip(0), y.flip(0)), eps=eps / 3, attacks=["cw20"]), "another order"),
        (evaluate(model, (x, y), eps=eps, attacks=["cw20"]), "different threat"),
        (evaluate(model, (x, y), eps=eps / 3, attacks=["pgd20"]), "different attacks"),
    ):
        with pytest.raises(UserError, match=message):
            compare(first, other)


@pytest.mark.parametrize("attack", ["cw20", "fast", "autoattack"])
def test_a_radius_for_each_feature_gives_the_closed_form(attack):
    model, scales = nn.Linear(6, 2), torch.tensor([1000, 1, 1, 0.001, 1, 1])
    x = torch.randn(24, 6) * scales
    model.weight.data /= scales
    radii = scales * torch.tensor([0.3, 0, 0.5, 0.2, 0, 0.1])
    logits = model(x).detach()
    robust = (logits[:, 0] - logits[:, 1]).abs() > ((model.weight[0] - model.weight[1]).abs() * radii).sum()
    result = evaluate(model, (x, logits.argmax(1)), eps=radii, bounds=None, attacks=[attack])
    assert np.array_equal(result.survivors, robust) and 0 < result.worst_case < 1 and not result.findings
    assert Evaluation.from_json(json.loads(json.dumps(result.to_json()))).threat == result.threat
    with pytest.raises(UserError, match=r"radii are shaped \(5,\)"):
        evaluate(model, (x, logits.argmax(1)), eps=radii[:5], bounds=None)
