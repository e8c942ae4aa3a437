"""Feature vectors and signals from an `.npz`, and the undefended baseline."""

from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_breast_cancer

from ams_adapters.robustbench import evaluate
from ams_adapters.weights import load_model
from ams_bench.runs.folder import Run
from terminal import SMALL, digit_arrays, read_csv

SHORT = "--set epochs=4 --set batch_size=32 --set attack.steps=2"


@pytest.mark.parametrize("recipe", ["images-pgd-ams", "tabular-trades"])
def test_a_table_in_its_own_units(ams, recipe):
    x, y = load_breast_cancer(return_X_y=True)
    x = (x - x.mean(0)) / x.std(0) * 100 + 7
    np.savez("d.npz", X_train=x[:400], y_train=y[:400], X_test=x[400:], y_test=y[400:])
    assert "mlp" in ams(f"train {recipe} --data d.npz {SHORT} --set eps=20 --out a")
    ams("eval a --attacks pgd20,fast --out t.csv")
    row = read_csv("t.csv")[0]
    fresh = evaluate(load_model("a"), (x[400:], y[400:]), eps=20, bounds=None, attacks=["pgd20", "fast"])
    assert row["worst case"] == f"{100 * fresh.worst_case:.2f}" and 60 < float(row["worst case"]) < float(row["clean"])
    ams("report a")
    np.save("rows.npy", x[400:])
    ams("predict a rows.npy --out p.csv")
    assert np.mean([int(row["class"]) for row in read_csv("p.csv")] == y[400:]) == fresh.accuracy["clean"]


def test_signals_with_the_users_own_network(ams):
    time = np.linspace(0, 1, 40)
    y = np.arange(300) % 3
    x = np.sin(2 * np.pi * (2 + 3 * y[:, None, None]) * time + np.random.rand(300, 6, 1) * 6)
    np.savez("d.npz", x=x, y=y)
    Path("mine.py").write_text(
        "from torch.nn import *\n"
        "build = lambda n: Sequential(Conv1d(6, 16, 7), BatchNorm1d(16), ReLU(), "
        "AdaptiveAvgPool1d(1), Flatten(), Linear(16, n))"
    )
    line = f"train images-pgd --data d.npz {SHORT} --set model=mine.py:build --set eps=0.1 --out a"
    assert "layout=signals" in ams(line, fails=True)
    ams(f"{line} --set layout=signals")
    ams("eval a --attacks fast --out t.csv")
    assert read_csv("t.csv")[0]["images"] == "60" and float(read_csv("t.csv")[0]["worst case"]) > 80
    ams("export a --out m.pt2")
    assert torch.export.load("m.pt2").module()(torch.zeros(2, 6, 40)).shape == (2, 3)


def test_standard_trains_on_clean_images_and_keeps_its_most_accurate_epoch(ams):
    np.savez("d.npz", **digit_arrays(600, 200))
    for recipe in ("standard", "pgd"):
        ams(f"train images-{recipe} --data d.npz {SMALL} --set eps=0.15 --set attack.steps=3 --out {recipe}")
    run = Run.open(Path("standard"))
    ams(f"train images-pgd --data d.npz {SMALL} --set attack.steps=0 --set attack.start=clean --out clean")
    assert [line["loss"] for line in run.history] == [line["loss"] for line in Run.open(Path("clean")).history]
    assert torch.load("standard/checkpoint.pt")["best_epoch"] == 1 + np.argmax(
        [line["val_clean"] for line in run.history]
    )
    ams("eval standard pgd --attacks pgd10")
    assert "“pgd” is more robust" in ams("report standard pgd")
    assert "makes none" in ams("train images-standard-ams --data d.npz --out a", fails=True)
