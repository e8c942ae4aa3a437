"""Each figure and verdict is about what it says: today's files, and the attacks in the table."""

import re
import shutil

import numpy as np
import pytest

from terminal import SMALL, digit_arrays, edit_npz, interrupted_after, read_csv


@pytest.fixture
def data(ams):
    np.savez("d.npz", **digit_arrays())
    return digit_arrays()


@pytest.fixture
def pair(ams, data):
    for name, recipe in (("a", "images-pgd"), ("b", "images-pgd-ams")):
        ams(f"train {recipe} --data d.npz {SMALL} --out {name}")


def table(ams, line):
    ams(f"{line} --out t.csv")
    return [row for row in read_csv("t.csv") if row["checkpoint"] != "best - final"]


@pytest.mark.parametrize("kept", [slice(40), slice(None, None, -1)], ids=["fewer", "as many"])
def test_a_sweep_reports_todays_test_set(ams, data, kept):
    sweep = f"sweep images-pgd --data d.npz {SMALL} --grid seed=0 --attacks pgd5 --out s"
    ams(sweep)
    edit_npz("d.npz", x_test=data["x_test"][kept] // 2, y_test=data["y_test"][kept])
    assert "test images have changed" in ams("report s --out t.csv") and not read_csv("t.csv")
    ams(sweep)
    assert table(ams, "report s --per-run") == table(ams, "eval s --attacks pgd5")


def test_a_test_set_that_is_gone_is_marked_and_one_that_moved_is_found(ams, pair):
    ams("eval a --attacks pgd2")
    shutil.move("d.npz", "moved.npz")
    assert {row["note"] for row in table(ams, "report a")} == {"test data not at hand"}
    assert "already finished" in ams(f"train images-pgd --data moved.npz {SMALL} --out a")
    assert {row["note"] for row in table(ams, "report a")} == {""}


def test_a_rewritten_generated_file_gives_no_verdict_and_no_resume(ams, data):
    more = digit_arrays(600, 0)
    line = f"--data d.npz {SMALL} --set generated.path=g.npz"
    np.savez("g.npz", image=more["x_train"][300:], label=np.roll(more["y_train"][300:], 1))
    ams(f"train images-pgd {line} --out a")
    np.savez("g.npz", image=more["x_train"][300:], label=more["y_train"][300:])
    ams(f"train images-pgd-ams {line} --out b")
    ams("eval a b --attacks pgd2")
    assert "No verdict: they differ in more than AMS (other generated images)" in ams("report a b")
    assert "other generated images" in ams(f"train images-pgd {line} --out a", fails=True)


def test_an_init_that_trained_on_gives_no_verdict_and_no_resume(ams, data):
    first = f"train images-pgd --data d.npz {SMALL} --out first"
    with interrupted_after(1):
        ams(first, fails=True)
    ams(f"train images-pgd --data d.npz {SMALL} --set init=first --out a")
    ams(first)
    ams(f"train images-pgd-ams --data d.npz {SMALL} --set init=first --out b")
    ams("eval a b --attacks pgd2")
    assert "No verdict: they differ in more than AMS (other init weights)" in ams("report a b")
    assert "other init weights" in ams("train a/config.yaml --out a", fails=True)


def test_an_unfinished_run_is_marked_and_gets_no_verdict(ams, data):
    ams(f"train images-pgd --data d.npz {SMALL} --out a")
    with interrupted_after(1):
        ams(f"train images-pgd-ams --data d.npz {SMALL} --out b", fails=True)
    assert "unfinished" in ams("eval a b --attacks pgd2 --checkpoint best")
    assert "No verdict: b is unfinished" in ams("report a b --out t.csv")
    assert "unfinished" in read_csv("t.csv")[-1]["note"]
    assert "unfinished" in ams("export b --name Doe2027Stage", fails=True)


def test_a_run_that_no_teacher_joined_gets_no_verdict(ams, data):
    ams(f"train images-pgd --data d.npz {SMALL} --out a")
    with pytest.warns(UserWarning, match="No teacher will join"):
        ams(f"train images-pgd-ams --data d.npz {SMALL} --set ams.interval=3 --out b")
    ams("eval a b --attacks pgd2")
    assert "No verdict: no teacher ever joined b" in ams("report a b")


def test_a_weaker_attack_never_hides_a_stronger(ams, pair):
    (strong,) = table(ams, "eval a --attacks fast --images 99 --checkpoint best")
    ams("eval a --attacks pgd1 --checkpoint best")
    assert [row["worst case"] for row in table(ams, "report a")] == [strong["worst case"], ""]
    ams("eval a --attacks pgd1 --images 99 --checkpoint best")
    assert table(ams, "report a")[0]["worst case"] == strong["worst case"]


def test_the_verdict_names_its_threat_and_attacks_and_rests_on_the_table(ams, pair):
    for harmless in ("--eps 0 --attacks pgd5", "--attacks ''"):
        ams(f"eval a b {harmless} --images 90")
        assert "No verdict" in ams("report a b")
    ams("eval a --attacks transfer-pgd5 --surrogate b")
    ams("eval b --attacks transfer-pgd5 --surrogate a")
    assert "No verdict" in ams("report a b")

    ams("eval a b --attacks pgd5")
    printed = ams("report a b --out t.csv")
    assert "Accuracy under pgd5 at Linf 0.05 on 100 test images" in printed
    column = {
        row["run"]: float(row["pgd5"])
        for row in read_csv("t.csv")
        if (row["checkpoint"], row["images"]) == ("final", "100")
    }
    assert float(re.search(r"final: robust (\S+)", printed)[1]) == pytest.approx(column["b"] - column["a"])
    ams("eval a --attacks fast")
    assert "not faced the same attacks" in ams("report a b")


def test_evaluating_one_run_with_more_seeds_is_not_the_same_attack(ams, pair):
    ams("eval a b --attacks pgd1")
    ams("eval a --attacks pgd1 --seed 1")
    assert "not faced the same attacks" in ams("report a b")


@pytest.mark.parametrize("images", ["", "--images 99"])
def test_a_finding_comes_from_all_that_is_known_of_a_model(ams, pair, images):
    ams("eval a --attacks pgd1 --eps 0.3 --checkpoint best")
    assert "Transfer from the surrogate" not in ams("report a --out r.html")
    ams(f"eval a --attacks transfer-pgd20 --surrogate a --eps 0.3 --checkpoint best {images}")
    ams("report a --out r.html")
    with open("r.html", encoding="utf-8") as page:  # noqa: PTH123
        assert "Transfer from the surrogate" in page.read()


def test_on_imbalanced_classes_the_best_checkpoint_has_learned_and_a_constant_one_is_flagged(ams):
    arrays = digit_arrays(600, 300)
    np.savez("d.npz", **arrays | {key: (arrays[key] == 8).astype(int) for key in ("y_train", "y_test")})
    ams(f"train images-pgd --data d.npz {SMALL} --set epochs=6 --set eps=0.12 --out a")
    best, _ = table(ams, "eval a --attacks pgd5")
    assert float(best["balanced clean"]) > 65 and not best["note"]

    for name, recipe in (("c", "images-pgd"), ("d", "images-pgd-ams")):
        ams(f"train {recipe} --data d.npz {SMALL} --set eps=0.45 --set attack.steps=4 --out {name}")
    assert "constant classifier" in ams("eval c d --attacks pgd5")
    constant = table(ams, "report c d")[0]
    assert float(constant["clean"]) > 85 and constant["balanced clean"] == "50.00"
    assert "No verdict" in ams("report c d")


def test_three_classes_get_a_verdict_under_the_default_attacks(ams):
    arrays = digit_arrays(500, 40)
    for split in ("train", "test"):
        kept = arrays[f"y_{split}"] < 3
        arrays |= {f"{kind}_{split}": arrays[f"{kind}_{split}"][kept] for kind in "xy"}
    np.savez("d.npz", **arrays)
    for name, recipe in (("a", "images-pgd"), ("b", "images-pgd-ams")):
        ams(f"train {recipe} --data d.npz {SMALL} --out {name}")
    ams("eval a b --checkpoint final --eps 0.45")
    assert "The run with AMS is" in ams("report a b")


def test_results_of_replaced_weights_are_dropped_and_the_stranger_is_not_evaluated(ams, pair):
    ams("eval a --attacks pgd2")
    shutil.copy("b/best.safetensors", "a/best.safetensors")
    assert [row["checkpoint"] for row in table(ams, "report a")] == ["final"]
    assert "not the file that this run wrote" in ams("eval a --attacks pgd2", fails=True)
