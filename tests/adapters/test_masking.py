"""What would inflate robust accuracy is refused, or found."""

import sys
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from ams_adapters.robustbench import evaluate
from ams_addon import UserError
from ams_addon.evaluation import attacks
from problems import MASKS, Masks, linear_problem


@pytest.mark.parametrize("mask", MASKS)
def test_masked_gradients_are_caught_and_fast_gets_past_them_without_autoattack(mask, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyautoattack", None)
    monkeypatch.delitem(sys.modules, "ams_adapters.robustbench.autoattack", raising=False)
    model, x, y, eps, _ = linear_problem(10, "Linf", 24)
    with pytest.warns(UserWarning, match="overstated"):
        fooled = evaluate(Masks(model, MASKS[mask]), (x, y), "Linf", 3 * eps, ["pgd20"])
        result = evaluate(Masks(model, MASKS[mask]), (x, y), "Linf", 3 * eps, ["fast"])
    truth = evaluate(model, (x, y), "Linf", 3 * eps, ["fast"]).worst_case
    assert fooled.findings and fooled.worst_case > truth + 0.2
    assert result.findings and result.accuracy["fast"] == truth


def test_saturated_logits_blind_pgd_but_not_fast():
    model, x, y, eps, robust = linear_problem(10, "Linf")
    saturated = Masks(model, lambda inner, images: 1e6 * inner(images))
    with pytest.warns(UserWarning, match="cross_entropy is NaN for 0 and zero"):
        evaluate(saturated, (x, y), "Linf", eps, ["pgd20"])
    assert np.array_equal(evaluate(saturated, (x, y), "Linf", eps, ["fast"]).survivors, robust)


def test_transfer_scores_the_target_and_is_reported_when_it_beats_the_white_box():
    model, x, y, eps, _ = linear_problem(10, "Linf")
    with pytest.warns(UserWarning) as caught:
        result = evaluate(
            Masks(model, MASKS["reversed"]), (x, y), "Linf", eps, ["cw20", "transfer-cw20"], surrogate=model
        )
    assert any("Transfer" in str(each.message) for each in caught)
    assert result.accuracy["transfer-cw20"] == evaluate(model, (x, y), "Linf", eps, ["cw20"]).accuracy["cw20"]


def test_an_example_outside_the_ball_does_not_count(monkeypatch):
    model, x, y, eps, robust = linear_problem(10, "Linf")
    monkeypatch.setattr(attacks, "audit_survivors", lambda found: setattr(found, "points", found.x.flip(0) * 3))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert evaluate(model, (x, y), "Linf", eps, ["fast"]).correct["fast"][robust].all()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model, x, y: (model, (x - 0.5) / 0.1, y), "normalise inside the model"),
        (lambda model, x, y: (model, x * torch.nan, y), "NaN"),
        (lambda model, x, y: (model, x, y + 10), "not a class"),
        (lambda model, x, y: (model, x[:, :, :3], y), "cannot take images"),
        (lambda model, x, y: (nn.Sequential(model, nn.Softmax(1)), x, y), "probabilities"),
        (lambda model, x, y: (Masks(model, lambda m, v: m(v + 0.1 * torch.randn_like(v))), x, y), "random"),
        (lambda model, x, y: (Masks(model, lambda m, v: m(v).detach()), x, y), "no gradient"),
    ],
)
def test_causes_of_inflation_are_refused(spoil, message):
    model, x, y = spoil(*linear_problem(10, "Linf")[:3])
    with pytest.raises(UserError, match=message):
        evaluate(model, (x, y), attacks=["pgd20"])


def test_a_weak_attacks_ordinary_misses_are_not_taken_for_masking():
    model, x, y, eps, robust = linear_problem(10, "Linf", 200)
    result = evaluate(model, (x, y), "Linf", eps, ["pgd5"])
    assert result.worst_case > robust.mean() + 0.02 and not result.findings
