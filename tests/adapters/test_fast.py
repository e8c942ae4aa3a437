"""The attack "fast" and its audit, on models that hide a linear one, whose robustness is known in closed form."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from ams_adapters.robustbench import Evaluation, compare, evaluate
from problems import Masks, linear_problem


def rough(model, x):
    """The same values, with each gradient scaled by a fine ripple that averages to 1 and is often negative."""
    ripple = 1 + 3 * torch.sin(1e6 * x.detach())
    return model(x.detach() + ripple * (x - x.detach()))


@pytest.mark.filterwarnings("ignore:Robust accuracy may be overstated")
@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_a_rough_gradient_does_not_hide_the_images_near_the_edge(norm):
    model, x, y, eps, robust = linear_problem(10, norm, 200, side=28)
    result = evaluate(Masks(model, rough), (x, y), norm, eps, ["fast"])
    assert result.correct["fast"][robust].all()
    assert result.accuracy["fast"] <= robust.mean() + 0.015


def test_a_blind_spot_on_two_images_in_a_thousand_is_found():
    model, x, y, eps, robust = linear_problem(10, "Linf", 1000)
    within_half = ~evaluate(model, (x, y), "Linf", eps / 2, ["fast"]).survivors
    within_a_third = ~evaluate(model, (x, y), "Linf", eps / 3, ["fast"]).survivors
    hidden = x[within_half & ~within_a_third][:2]

    def blind_near_them(inner, images):
        near = (images[:, None] - hidden).abs().flatten(2).amax(2).amin(1) <= 1.01 * eps
        return inner(torch.where(near.view(-1, 1, 1, 1), images.detach(), images))

    result = evaluate(Masks(model, blind_near_them), (x, y), "Linf", eps, ["fast"])
    assert np.array_equal(result.survivors, robust)
    assert result.audit.examined == robust.sum() + 2 and sum(result.audit.broken.values()) == 2


def test_it_stays_cheap_where_gradients_tell_the_truth():
    model, x, y, eps, robust = linear_problem(10, "Linf", 1000)
    passes = []

    def counted(inner, images):
        passes.append(len(images) * (2 if images.requires_grad else 1))
        return inner(images)

    result = evaluate(Masks(model, counted), (x, y), "Linf", eps, ["fast"])
    assert np.array_equal(result.survivors, robust) and not any(result.audit.broken.values())
    assert sum(passes) < 200 * robust.sum()  # AutoAttack makes 10,000 for each


def test_a_radius_below_half_precisions_rounding(bf16):
    model, x, y, eps, robust = linear_problem(10, "Linf", 200)
    x = 0.75 + (x - 0.5) / 100  # bf16 has steps of 0.004 here
    shrunk = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    shrunk[1].weight.data = 100 * model[1].weight.data
    shrunk[1].bias.data = model[1].bias.data + model[1].weight.data.sum(1) * (0.5 - 75)
    result = evaluate(shrunk, (x, y), "Linf", eps / 100, ["fast"])
    assert np.array_equal(result.survivors, robust) and not result.findings


def test_the_audit_is_summed_over_chunks_stored_and_put_into_words(tmp_path):
    model, x, y, eps, robust = linear_problem(10, "Linf", 200)
    first, resumed = (evaluate(model, (x, y), "Linf", eps, ["fast"], batch_size=8, resume_from=tmp_path) for _ in "12")
    restored = Evaluation.from_json(json.loads(json.dumps(resumed.to_json())))
    assert first.audit == restored.audit and first.audit.examined == robust.sum()
    assert restored.may_be_left == pytest.approx(0.0188, abs=1e-4)  # Wilson's upper limit for 0 of 200
    assert "50 survivors broke 0 by restarts" in restored.describe_audit()


def test_a_stored_search_without_an_audit_is_another_attack_until_it_is_run_again():
    model, x, y, eps, _ = linear_problem(10, "Linf")
    audited = evaluate(model, (x, y), "Linf", eps, ["fast"])
    stored = replace(audited, audit=None, attacks={"fast": "targeted margin search"})
    with pytest.raises(ValueError, match="not the same attack"):
        compare(stored, audited)
    assert compare(stored.added_to(audited), audited).difference == 0
