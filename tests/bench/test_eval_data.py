"""`ams eval` on other data than the run's: classes are matched by name, and images brought to the model's size."""

import numpy as np
import pytest
import torch

from ams_adapters.weights import load_model
from files import write_tree
from terminal import SMALL, digit_arrays, read_csv

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
ARRAYS = digit_arrays()
X, Y = ARRAYS["x_test"], ARRAYS["y_test"]


@pytest.fixture
def truth(ams):
    """Trains the run `a` on named classes, and returns which test images it gets right."""
    np.savez("d.npz", **ARRAYS, classes=NAMES)
    ams(f"train images-pgd --data d.npz {SMALL} --out a")
    return (load_model("a")(torch.tensor(X) / 255).argmax(1).numpy() == Y).astype(float)


def clean(ams, line):
    ams(f"eval {line} --attacks '' --out t.csv")
    return float(read_csv("t.csv")[0]["clean"])


@pytest.mark.parametrize("target", ["a", "a/best.safetensors"])
def test_class_names_travel_with_the_weights(ams, truth, target, tmp_path):
    np.savez("reversed.npz", x_test=X, y_test=9 - Y, classes=NAMES[::-1])
    assert clean(ams, f"{target} --data reversed.npz") == pytest.approx(100 * truth.mean())
    write_tree(tmp_path / "some", X[Y > 6, 0], Y[Y > 6], NAMES)
    assert clean(ams, f"{target} --data some") == pytest.approx(100 * truth[Y > 6].mean(), abs=0.01)
    np.savez("other.npz", x_test=X, y_test=Y, classes=list("abcdefghij"))
    assert "other classes (a, b" in ams(f"eval {target} --data other.npz", fails=True)


def test_a_run_on_numbered_classes_must_be_told_their_names(ams, tmp_path):
    np.savez("d.npz", **ARRAYS)
    ams(f"train images-pgd --data d.npz {SMALL} --out a")
    write_tree(tmp_path / "named" / "test", X[:, 0], Y, NAMES)
    assert "--classes" in ams("eval a --data named", fails=True)
    assert clean(ams, f"a --data named --classes {','.join(NAMES)}") == clean(ams, "a")


@pytest.mark.parametrize("target", ["a", "a/best.safetensors"])
def test_a_test_split_alone_and_images_of_another_size_are_evaluated(ams, truth, target):
    np.savez("large.npz", X_test=X.repeat(4, 2).repeat(4, 3), y_test=Y)
    assert "100 image(s) are resized from 32×32 to 8×8" in ams(f"eval {target} --data large.npz --attacks ''")
    assert clean(ams, f"{target} --data large.npz") == pytest.approx(100 * truth.mean(), abs=8)


def test_plain_class_folders_get_a_stratified_test_split_that_is_never_trained_on(ams, tmp_path):
    write_tree(tmp_path / "plain", ARRAYS["x_train"][:, 0], ARRAYS["y_train"], NAMES)
    ams(f"train images-pgd --data plain {SMALL} --out a")
    for target in ("a", "a/best.safetensors --data plain"):
        ams(f"eval {target} --attacks pgd1 --out t.csv")
        row = read_csv("t.csv")[0]
        assert int(row["images"]) == np.round(0.2 * np.bincount(ARRAYS["y_train"])).sum() and not row["note"]
