"""Images that were trained on are never held out or tested on unnoticed."""

import numpy as np
import pytest

from ams_bench.runs.folder import Run
from files import write_tree
from terminal import SMALL, digit_arrays, read_csv

ARRAYS = digit_arrays(220, 100)


def images_of(arrays, rows):
    return {image.tobytes() for image in arrays["x_train"][rows]}


def trained_on(run, arrays):
    return images_of(arrays, np.setdiff1d(np.arange(len(arrays["x_train"])), run.record.held_out))


def test_held_out_images_are_unseen_through_a_chain_of_inits(ams, tmp_path):
    seen = set()
    for name, init, rows in (("a", "null", slice(180)), ("b", "a", slice(200)), ("c", "b", slice(None, None, -1))):
        arrays = {key: ARRAYS[key][rows] for key in ("x_train", "y_train")}
        np.savez(f"{name}.npz", **arrays)
        ams(f"train images-pgd --data {name}.npz {SMALL} --set epochs=1 --set init={init} --out {name}")
        run = Run.open(tmp_path / name)
        held_out = images_of(arrays, run.record.held_out)
        assert len(held_out) == len(arrays["x_train"]) // 10 and not held_out & seen
        seen |= trained_on(run, arrays)


def test_fine_tuning_with_labels_holds_out_what_pre_training_without_them_did(ams, tmp_path):
    np.savez("unlabelled.npz", x_train=ARRAYS["x_train"])
    np.savez("labelled.npz", **ARRAYS)
    ams(f"train images-advcl --data unlabelled.npz {SMALL} --set epochs=1 --out pre")
    ams("train images-advcl-slf --data labelled.npz --set init=pre --set epochs=1 --out tuned")
    pre, tuned = (Run.open(tmp_path / name) for name in ("pre", "tuned"))
    assert not images_of(ARRAYS, tuned.record.held_out) & trained_on(pre, ARRAYS)
    assert not tuned.weights("best").lineage.outside_data


def test_copies_of_held_out_images_are_not_trained_on(ams, tmp_path):
    np.savez("d.npz", **{key: np.concatenate([ARRAYS[key]] * 2) for key in ("x_train", "y_train")})
    assert "are copies of held-out ones" in ams(f"train images-pgd --data d.npz {SMALL} --set epochs=1 --out a")
    lineage = Run.open(tmp_path / "a").weights("best").lineage
    assert not np.intersect1d(lineage.trained, lineage.held_out).size and len(lineage.held_out) > 30


@pytest.mark.parametrize("route", ["x_train", "generated", "init", "folders"])
def test_test_images_that_were_trained_on_are_counted_and_bar_a_verdict(ams, route, tmp_path):
    leaky = {f"{kind}_train": np.concatenate([ARRAYS[f"{kind}_train"], ARRAYS[f"{kind}_test"][:50]]) for kind in "xy"}
    np.savez("clean.npz", **ARRAYS)
    np.savez("leaky.npz", **ARRAYS | leaky)
    np.savez("g.npz", image=ARRAYS["x_test"][:50], label=ARRAYS["y_test"][:50])
    for split, arrays in (("train", leaky), ("test", ARRAYS)):
        write_tree(tmp_path / "tree" / split, arrays[f"x_{split}"][:, 0], arrays[f"y_{split}"], "0123456789")
    if route == "init":
        ams(f"train images-pgd --data leaky.npz {SMALL} --out first")
    options = {
        "x_train": "--data leaky.npz",
        "generated": "--data clean.npz --set generated.path=g.npz",
        "init": "--data clean.npz --set init=first",
        "folders": "--data tree --set image_size=12",
    }
    for name, recipe in (("a", "images-pgd"), ("b", "images-pgd-ams")):
        assert "50 of the 100 test images" in ams(f"train {recipe} {options[route]} {SMALL} --out {name}")
    ams("eval a b --attacks pgd2 --out t.csv")
    assert "trained on 50 of the test images" in read_csv("t.csv")[0]["note"]
    assert "No verdict: a, b trained on test images" in ams("report a b")


def test_selection_on_the_test_set_and_generated_data_are_inherited(ams, tmp_path):
    np.savez("d.npz", **ARRAYS)
    np.savez("g.npz", image=ARRAYS["x_train"] // 2, label=ARRAYS["y_train"])
    ams(f"train images-pgd --data d.npz {SMALL} --set select=test --set generated.path=g.npz --out a")
    ams(f"train images-pgd --data d.npz {SMALL} --set init=a --out b")
    ams(f"train images-pgd --data d.npz {SMALL} --set init=b/final.safetensors --out c")
    assert "selected on test" in ams("eval c --attacks pgd1")
    lineage = Run.open(tmp_path / "c").weights("final").lineage
    assert lineage.generated and lineage.selected_on_test and not lineage.outside_data
