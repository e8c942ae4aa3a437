"""A run's folder resumes only its own run, mends itself where it can, and costs the user no file."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ams_adapters.datasets import images as image_reader
from ams_bench.runs.folder import Run
from files import write_tree
from terminal import SMALL, digit_arrays, interrupted_after, run_ams

TRAIN = f"train images-pgd-ams --data DATA {SMALL} --out a"


def zero_the_middle(path):
    content = path.read_bytes()
    middle = len(content) // 2
    path.write_bytes(content[:middle] + bytes(4096) + content[middle + 4096 :])


def test_an_edited_config_is_refused_and_changes_no_report(ams):
    ams(TRAIN)
    config = Path("a/config.yaml")
    config.write_text(config.read_text().replace("epochs: 3", "epochs: 40"))
    assert "epochs was 3, now 40" in ams("train a/config.yaml --out a", fails=True)
    ams("report a")
    assert "3 epochs" in Path("report.html").read_text(encoding="utf-8") and "epochs: 40" in config.read_text()


def test_replacing_a_streamed_image_is_noticed_though_its_name_and_time_stay(ams, tmp_path, monkeypatch):
    monkeypatch.setattr(image_reader, "MAX_RESIDENT_BYTES", 0)
    arrays = digit_arrays()
    write_tree(tmp_path / "tree" / "train", arrays["x_train"][:, 0], arrays["y_train"], "0123456789")
    line = f"train images-pgd --data tree {SMALL} --out a"
    with interrupted_after(1):
        ams(line, fails=True)
    file = max(Path("tree/train/7").iterdir())
    original = file.read_bytes()
    status = file.stat()
    Image.new("L", (8, 8)).save(file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "other images" in ams(line, fails=True)
    file.write_bytes(original)
    assert "resuming after epoch 1" in ams(line)


@pytest.mark.parametrize("pattern", ["checkpoint.pt", "frozen/ams-teacher-1-*", "frozen/best-*", "best.safetensors"])
def test_damage_inside_a_file_is_named(ams, pattern):
    with interrupted_after(2):
        ams(TRAIN, fails=True)
    (path,) = Path("a").glob(pattern)
    zero_the_middle(path)
    assert f"{path} is damaged" in ams(TRAIN, fails=True)


def test_another_runs_checkpoint_is_refused(ams):
    with interrupted_after(1):
        ams(TRAIN, fails=True)
        ams(TRAIN.replace("--out a", "--set seed=1 --out b"), fails=True)
    shutil.copytree("b/frozen", "a/frozen", dirs_exist_ok=True)
    shutil.copy("b/checkpoint.pt", "a")
    assert "seed was 1, now 0" in ams(TRAIN, fails=True)


def test_the_settings_are_checked_again_under_the_lock(ams, digits_file, monkeypatch):
    locked = Run.locked

    def overtaken(run):
        monkeypatch.setattr(Run, "locked", locked)
        run_ams(f"train images-pgd --data {digits_file} {SMALL} --set seed=5 --out a")
        return locked(run)

    monkeypatch.setattr(Run, "locked", overtaken)
    assert "seed was 5, now 0" in ams(TRAIN, fails=True)
    assert Run.open(Path("a")).config.seed == 5 and Run.open(Path("a")).finished


@pytest.mark.parametrize("name", ["best.safetensors", "final.safetensors", "metrics.jsonl"])
def test_the_advice_for_a_lost_file_restores_it(ams, name):
    ams(TRAIN)
    path = Path("a", name)
    whole = path.read_bytes()
    if name == "metrics.jsonl":
        path.write_bytes(whole[:-30])
    else:
        path.unlink()
    message = ams("report a" if name == "metrics.jsonl" else "eval a --attacks pgd1", fails=True)
    assert name in message
    ams(message.partition(": ams ")[2])
    assert path.read_bytes() == whole


def test_a_finished_run_without_its_checkpoint_is_never_trained_anew(ams):
    ams(TRAIN)
    final = Path("a/final.safetensors").read_bytes()
    for name in ("checkpoint.pt", "best.safetensors"):
        Path("a", name).unlink()
    assert "no checkpoint.pt to restore" in ams(TRAIN) and Path("a/final.safetensors").read_bytes() == final
    assert "no checkpoint.pt to restore" in ams("eval a", fails=True)


@pytest.mark.parametrize("content", [{"version": 1, "tool": "theirs"}, {"steps": []}, [1]])
def test_another_tools_run_json_is_named(ams, content):
    Path("a").mkdir()
    Path("a/run.json").write_text(json.dumps(content))
    for line in (TRAIN, "eval a", "report a", "export a --name Doe2027Stage"):
        assert "run.json" in ams(line, fails=True)
    assert [path.name for path in Path("a").iterdir()] == ["run.json"]


@pytest.mark.parametrize(
    ("line", "file"),
    [
        (f"sweep images-pgd --data DATA {SMALL} --grid seed=0 --out s", "s/report.html"),
        ("report a --out s/notes.md", "s/notes.md"),
        ("eval a --out s/results.csv", "s/results.csv"),
        ("demo --out s", "s/report.html"),
        ("bench --out s/paper.tex", "s/paper.tex"),
    ],
)
def test_a_file_that_we_did_not_write_is_not_overwritten(ams, line, file):
    Path("s").mkdir()
    Path(file).write_text("run, my thesis")
    assert "did not write it" in ams(line, fails=True)
    assert Path(file).read_text() == "run, my thesis" and len(list(Path("s").iterdir())) == 1


def test_a_read_only_run_is_evaluated_and_a_refused_write_names_its_cause(ams, monkeypatch):
    ams(TRAIN)
    monkeypatch.setattr(
        os, "access", lambda path, mode: mode != os.W_OK or Path(path).name != "a"
    )  # permissions do not bind root
    assert "read-only" in ams("eval a --attacks pgd1") and not Path("a/evaluations").exists()
    assert "read-only" in ams("report a --out a/report.html", fails=True)


def test_a_sweep_without_a_test_set_fails_before_it_trains(ams):
    np.savez("d.npz", **{key: value for key, value in digit_arrays().items() if "train" in key})
    assert "no test set" in ams(f"sweep images-pgd --data d.npz {SMALL} --grid seed=0,1 --out s", fails=True)
    assert not Path("s").exists()
