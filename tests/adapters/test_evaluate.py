"""Evaluation, on answers that are known beforehand."""

import copy
import json
import sys
from pathlib import Path

import numpy as np
import pyautoattack
import pytest
import torch
from scipy import stats
from sklearn.datasets import load_sample_image
from torch import nn

from ams_adapters.networks import ModelSpec
from ams_adapters.robustbench import Evaluation, evaluate, evaluate_corruptions, radius_curve, steps_curve
from ams_adapters.robustbench.protocols import CORRUPTIONS
from ams_adapters.weights import load_model
from ams_addon import UserError
from problems import linear_problem
from support import Net, digits, same_state


@pytest.mark.parametrize("norm", ["Linf", "L2"])
@pytest.mark.parametrize("classes", [2, 10, 100])
def test_fast_finds_a_linear_models_closed_form_and_nothing_claims_more(norm, classes, bf16):
    model, x, y, eps, robust = linear_problem(classes, norm, 200)
    result = evaluate(model, (x, y), norm, eps, ["pgd20", "cw20", "fast"])
    assert result.accuracy["clean"] == 1 and np.array_equal(result.correct["fast"], robust) and not result.findings
    for name in ("pgd20", "cw20"):
        assert result.correct[name][robust].all() and result.accuracy[name] < 0.45
    assert result.worst_case == 0.25


@pytest.mark.parametrize(
    ("norm", "classes", "key"),
    [
        ("Linf", 10, "autoattack"),
        ("L2", 3, "autoattack-adapted"),
        ("Linf", 5, "autoattack-adapted"),
        ("Linf", 2, "autoattack-adapted"),
    ],
)
def test_autoattack_finds_it_too_and_only_the_standard_suite_has_its_name(norm, classes, key):
    model, x, y, eps, robust = linear_problem(classes, norm, 16)
    tracer = sys.gettrace()
    result = evaluate(model, (x, y), norm, eps, ["autoattack"])
    assert list(result.accuracy) == ["clean", key] and np.array_equal(result.correct[key], robust)
    assert sys.gettrace() is tracer


@pytest.mark.slow
def test_the_undefended_resnet_of_pyautoattack_has_no_robustness():
    model = load_model(Path(pyautoattack.__file__).parent / "examples" / "model_test.pt", ModelSpec("resnet18"))
    photo = torch.tensor(load_sample_image("china.jpg").copy()).permute(2, 0, 1) / 255
    x = torch.stack([photo[:, row : row + 128 : 4, 300:428:4] for row in range(0, 300, 50)])
    result = evaluate(model, (x, model(x).argmax(1)), attacks=["pgd20", "autoattack", "fast"])
    assert result.accuracy == {"clean": 1, "pgd20": 0, "autoattack": 0, "fast": 0}


def test_a_model_in_train_mode_is_evaluated_in_eval_mode_and_left_as_it_was():
    model, (x, y) = Net(dropout=0.5), digits(100)
    model.norm.eval()
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.no_grad():
        result = evaluate(model, (x.numpy(), np.eye(10)[y]), eps="1/255", attacks=["pgd2", "fast"])
    assert model.training and not model.norm.training and model.conv.weight.requires_grad
    assert same_state(model.state_dict(), state) and torch.equal(torch.get_rng_state(), random_state)
    assert np.array_equal(result.correct["clean"], model.eval()(x).argmax(1) == y)


def test_an_interrupted_evaluation_resumes_and_never_reuses_another_models_chunks(tmp_path):
    model, x, y, eps, _ = linear_problem(10, "Linf")
    started, options = [], {"eps": eps, "attacks": ["pgd2"], "batch_size": 5}

    def interrupt(attack, done, total):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        evaluate(model, (x, y), **options, resume_from=tmp_path, on_progress=interrupt)
    options["on_progress"] = lambda attack, done, total: started.append(done)
    resumed = evaluate(model, (x, y), **options, resume_from=tmp_path)
    assert started == [2, 3] and np.array_equal(resumed.survivors, evaluate(model, (x, y), **options).survivors)
    model[1].bias.data[0] += 1e-3
    started.clear()
    evaluate(model, (x, y), **options, resume_from=tmp_path)
    assert started == [0, 1, 2, 3]


def test_a_result_records_its_setting_and_survives_json():
    model, x, y, eps, _ = linear_problem(10, "Linf")
    result, shuffled = (
        evaluate(model, data, eps=eps, attacks=["cw5"], seed=3) for data in ((x, y), (x.flip(0), y.flip(0)))
    )
    restored = Evaluation.from_json(json.loads(json.dumps(result.to_json())))
    assert (restored.eps, restored.seed, restored.images, restored.accuracy) == (eps, 3, 40, result.accuracy)
    assert restored.fingerprint == shuffled.fingerprint and restored.sequence != shuffled.sequence
    expected = stats.binomtest(int(result.correct["cw5"].sum()), 40).proportion_ci(method="wilson")
    assert restored.intervals["cw5"] == pytest.approx(tuple(expected))
    clean, adversarial = restored.examples[0].images()
    assert 0 < np.abs(adversarial.astype(int) - clean).max() <= 255 * eps + 1


def test_curves():
    model, x, y, eps, robust = linear_problem(2, "Linf")
    assert list(radius_curve(model, (x, y), "Linf", [0.24, 0, eps]).values()) == [1, robust.mean(), 0]
    by_steps = steps_curve(model, (x, y), "Linf", eps, [1, 20])
    assert by_steps[1] > by_steps[20] == robust.mean()


def test_corruptions_are_scored_by_kind_and_severity(tmp_path):
    model, images = (
        nn.Sequential(nn.Flatten(), nn.Linear(48, 4)),
        np.random.randint(256, size=(15, 50, 4, 4, 3), dtype=np.uint8),
    )
    labels = np.tile(np.arange(10) % 4, 5).astype(np.uint8)
    np.save(tmp_path / "labels.npy", labels)
    with pytest.raises(UserError, match="lacks 15"):
        evaluate_corruptions(model, tmp_path)
    for name, block in zip(CORRUPTIONS, images, strict=True):
        np.save(tmp_path / f"{name}.npy", block)
    right = model(torch.tensor(images).flatten(0, 1).permute(0, 3, 1, 2) / 255).argmax(1).view(15, 50).numpy() == labels
    np.testing.assert_allclose(
        list(evaluate_corruptions(model, tmp_path, 6).values()), right.reshape(15, 5, 10)[..., :6].mean(2)
    )
