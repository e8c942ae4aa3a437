"""Ranks and RobustBench submissions. Digits stand in for CIFAR-10's test set, under its real protocol otherwise."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from ams_adapters.robustbench import leaderboard
from ams_adapters.weights import load_model
from ams_bench.runs.folder import Run
from ams_bench.runs.results import stored_results
from ams_bench.shipping.submission import architecture_name
from support import digits, slow
from terminal import SMALL, digit_arrays

ARRAYS = digit_arrays(200, 1000)


def as_if_standard(ams, options="", arrays=ARRAYS, dataset="cifar10", **changes):
    """Trains the run `a`, and stores for it a result that reads as a full standard evaluation."""
    np.savez("d.npz", **arrays)
    ams(f"train images-pgd --data d.npz {SMALL} {options} --out a")
    ams("eval a --attacks '' --checkpoint best")
    run = Run.open(Path("a"))
    (result,) = stored_results(run)
    correct = {"clean": np.arange(1000) < 850, "autoattack": np.arange(1000) < 735}
    standard = {"eps": 8 / 255, "correct": correct, "attacks": {"autoattack": "standard"}}
    shutil.rmtree("a/evaluations")
    replace(result, dataset=dataset, evaluation=replace(result.evaluation, **standard | changes)).add_to(run)
    return stored_results(run)[0]


def with_test_images_in_training(count):
    return ARRAYS | {f"{k}_train": np.concatenate([ARRAYS[f"{k}_train"], ARRAYS[f"{k}_test"][:count]]) for k in "xy"}


FAST_ONLY = {"correct": dict.fromkeys(["clean", "fast"], np.ones(1000, bool)), "attacks": {"fast": ""}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataset": None}, "whole test set"),
        ({"dataset": "svhn"}, "no Linf leaderboard"),
        ({"eps": 0.031}, "radius is 0.031"),
        (FAST_ONLY, "AutoAttack was not run"),
        ({"findings": ["Zero gradients."]}, "in doubt"),
        ({"arrays": with_test_images_in_training(20)}, "selected on 20 of the test images"),
    ],
)
def test_what_departs_from_the_protocol_is_neither_ranked_nor_exported(ams, changes, message):
    as_if_standard(ams, **changes)
    assert message in ams("export a --name Doe2027Stage --out out", fails=True) and not Path("out").exists()
    ams("report a")
    assert "would rank" not in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("model", ["small", slow("timm/test_resnet")])
def test_a_comparable_result_is_ranked_and_exports_a_loader_that_needs_none_of_our_code(ams, model):
    result = as_if_standard(ams, f"--set model={model}", with_test_images_in_training(1))  # as CIFAR has duplicates
    assert leaderboard.rank(result.evaluation, "cifar10")[0] == 2  # between 73.71 and 73.10
    ams("report a")
    page = Path("report.html").read_text(encoding="utf-8")
    assert "would rank 2 of" in page and "2025-03-31" in page

    ams("export a --name Doe2027Stage --authors 'J. Doe' --out out")
    info = json.loads(Path("out/model_info/cifar10/Linf/Doe2027Stage.json").read_text())
    assert [info[key] for key in ("eps", "clean_acc", "autoattack_acc", "footnote")] == ["8/255", "85.00", "73.50", ""]
    assert info["additional_data"] is False and info["unreliable"] is False
    assert "- **Robust accuracy**: 73.50\n" in Path("out/Doe2027Stage.md").read_text()
    x = digits(4)[0]
    torch.save(x, "out/x.pt")
    code = "import sys; sys.modules.update(ams_addon=None, ams_adapters=None, ams_bench=None)"
    code += "; import torch, Doe2027Stage as m; torch.save(m.load_model()(torch.load('x.pt')), 'z.pt')"
    subprocess.run([sys.executable, "-c", code], cwd="out", check=True)
    assert torch.equal(torch.load("out/z.pt"), load_model("a")(x))


def test_networks_are_named_as_on_the_leaderboard():
    names = map(architecture_name, ["wrn-34-10", "wrn-28-10-swish", "preactresnet18-swish", "resnet18"])
    assert list(names) == ["WideResNet-34-10", "WideResNet-28-10", "PreActResNet-18", "ResNet-18"]


def test_what_init_saw_is_declared(ams):
    other = digit_arrays(1500, 100)
    np.savez("other.npz", **other | {key: other[key][1300:] for key in ("x_train", "y_train")})
    np.savez("g.npz", image=ARRAYS["x_train"] // 2, label=ARRAYS["y_train"])
    ams(f"train images-pgd --data other.npz {SMALL} --set select=test --set generated.path=g.npz --out first")
    as_if_standard(ams, "--set init=first")
    ams("export a --name Doe2027Stage --out out")
    info = json.loads(Path("out/model_info/cifar10/Linf/Doe2027Stage.json").read_text())
    assert (
        info["additional_data"] and "synthetic" in info["footnote"] and "selected on the test set" in info["footnote"]
    )


def test_an_entry_that_is_there_already_is_left_alone(ams):
    as_if_standard(ams)
    mine = Path("out/model_info/cifar10/Linf/Doe2027Stage.json")
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    assert "exists already" in ams("export a --name Doe2027Stage --out out", fails=True)
    assert mine.read_text() == "mine" and not Path("out/Doe2027Stage").exists()
