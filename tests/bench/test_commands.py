"""The commands, as a user types them."""

import csv
import subprocess
import sys

import pytest
import torch

from ams_adapters.weights import read_weights
from ams_bench.runs.folder import Run

SMALL = "--set epochs=2 --set batch_size=60 --set attack.steps=1 --set eps=0.05"


def test_train_eval_report(ams, tmp_path, bf16):
    for name, recipe in (("a", "cifar10-trades"), ("b", "cifar10-trades-ams")):
        assert "left" in ams(f"train {recipe} --data DATA {SMALL} --set model=sprinter-8 --set epochs=5 --out {name}")
        output = ams(f"eval {name} --attacks pgd5,CW5 --surrogate a --images 40")
        assert all(word in output for word in ("cw5", "transfer-pgd20", "best - final"))
    assert "b against a" in ams("report a b --out page.html") and (tmp_path / "page.html").exists()
    assert "already finished" in ams("train b/config.yaml --out b")
    assert "whole test set" in ams("export b --name Doe2027Stage", fails=True)

    ams("eval b --attacks pgd5 --checkpoint best --out run.csv")
    ams("eval b/best.safetensors --data DATA --attacks pgd5 --eps 0.05 --out file.csv")
    rows = [(tmp_path / name).read_text().splitlines()[1].split(",")[2:] for name in ("run.csv", "file.csv")]
    assert rows[0] == rows[1]
    torch.save(read_weights(tmp_path / "b/best.safetensors").state, "theirs.pt")
    assert "--normalise" in ams("eval theirs.pt --data DATA", fails=True)
    assert "pgd1" in ams("eval theirs.pt --data DATA --model sprinter-8 --normalise half --attacks pgd1")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train cifar10-pgd --data nowhere.npz --out a", "no data at"),
        ("train cifar10-generated --data DATA --out a", "generated.path"),
        ("train cifar10-pgd-ams --data DATA --set ams.interval=0 --out a", "interval"),
        ("train cifar10-pgd --data DATA --set model=wrn-994-99 --out a", "memory"),
        ("eval runs/none", "no run or weights file"),
        ("eval . --attacks autoatack", "Did you mean 'autoattack'"),
        ("eval . --checkpoint ''", "Unknown checkpoint"),
        ("report .", "not a run"),
        ("sweep cifar10-pgd --grid epoch=1,2 --out a", "Did you mean 'epochs'"),
        ("reproduce tabel3", "Did you mean 'table3'"),
        ("bench --suite steps", "Did you mean 'step'"),
    ],
)
def test_a_fault_is_one_line_and_does_not_block_the_corrected_command(ams, tmp_path, line, message):
    output = ams(line, fails=True)
    assert output.startswith("error: ") and message in output and "\n" not in output
    assert not [path for path in tmp_path.rglob("[!.]*") if path.is_file()]


@pytest.mark.slow
def test_a_sweep_survives_a_failed_cell_resumes_and_ends_in_one_report(ams, tmp_path):
    line = f"sweep cifar10-pgd-ams --data DATA {SMALL} --set image_size=16 --attacks pgd2 --out s"
    line += " --grid 'model=timm/test_convnext[23],wrn-11-1' --grid ams.weight=0,0.5"
    assert "2 of 6 cell(s) failed" in ams(line, fails=True)
    run = Run.open(tmp_path / "s" / "model=timm-test_convnext2_ams.weight=0.5")
    assert run.config.optimizer.name == "adamw" and "depth is 10, 16" in (tmp_path / "s" / "report.html").read_text()
    again = ams(line, fails=True)
    assert again.count("already finished") == 4 and again.count(" against ") == 2


def test_a_sweep_through_submitit(ams, tmp_path):
    ams(f"sweep cifar10-pgd --data DATA {SMALL} --grid model=small --cluster local --resource timeout_min=5 --out s")
    assert Run.open(tmp_path / "s" / "model=small").finished and any((tmp_path / "s" / "jobs").iterdir())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "only", "measure", "printed"),
    [
        ("table1", "CIFAR-10 Linf", "faa", "89.97"),
        ("table5", "m=50", "best.autoattack", "51.04"),
        ("table11", "CIFAR-10 PGD-10+AMS", "best.transfer-cw20", "60.47"),
        ("figure3", "SVHN", "sequential2", ""),
        ("tableA1", "AFF", "epoch_seconds", "136.08"),
        ("figureA2", "SimCLR ALF", "best.pgd20@4/255", ""),
    ],
)
def test_reproduce_keeps_reduced_figures_in_their_own_column(ams, tmp_path, name, only, measure, printed):
    line = f"reproduce {name} --only '{only}' --data DATA --data svhn=DATA --set model=small {SMALL}"
    line += " --fast --images 20 --out r"
    assert "Rough cost" in ams(line + " --estimate") and not (tmp_path / "r").exists()
    ams(line)
    header, *rows = csv.reader((tmp_path / "r" / f"{name}.csv").read_text().splitlines())
    row = next(row for row in rows if row[1] == measure)
    assert (
        "reduced" in header[4]
        and "fast" in header[4]
        and row[2:4] == [printed, "not run"]
        and 0 <= float(row[4]) <= 100
    )


def test_rows_that_a_paper_only_quotes_stay_quotations(ams):
    assert ams("reproduce table2 --only AVMixup").count("quoted only") == 4


def test_bench_compares_every_contender(ams, tmp_path):
    ams(
        "bench --suite step,loop,art,teachers,methods,advcl --model small --image-size 8 --batch-size 4 "
        "--rounds 1 --out b.csv"
    )
    rows = list(csv.reader((tmp_path / "b.csv").read_text().splitlines()))[1:]
    assert all(float(row[4]) > 0 for row in rows)
    assert {"PGD-10 step", "trades step", "pgd-awp step", "pgd-dgc step", "AdvCL pre-training step"} <= {
        row[0] for row in rows
    }


def test_recipes_and_doctor(ams, tmp_path):
    assert "cifar10-trades-s2o-ams\n" in ams("recipes")
    (tmp_path / "shown.yaml").write_text(ams("recipes cifar10-mart-ams"))
    assert ams("recipes shown.yaml") == ams("recipes cifar10-mart-ams")
    assert torch.__version__.partition("+")[0] in ams("doctor")


def test_help_does_not_load_torch_and_a_missing_extra_gives_its_install_line():
    def without(module, *arguments):
        code = f"import sys; sys.modules[{module!r}] = None; from ams_bench.__main__ import main; main()"
        return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)

    assert "reproduce" in without("torch", "--help").stdout
    assert (
        without("typer", "demo").stderr
        == 'error: typer is not installed. In your clone of ams-addon, run: pip install ".[all]"\n'
    )


def test_the_race_times_recipes_beside_a_plain_loop(ams, digits_file, tmp_path):
    racers = ["digits-sprint epochs=1 batch_size=30", "digits-sprint epochs=6 batch_size=30", "torchattacks epochs=2"]
    options = " ".join(f"--racer '{racer}'" for racer in racers)
    ams(f"bench --suite race {options} --data {digits_file} --images 50 --out r.csv --plot r.svg")
    short, long, *loop = list(csv.DictReader((tmp_path / "r.csv").read_text().splitlines()))
    assert short["racer"] == long["racer"] == "digits-sprint batch_size=30"
    assert float(short["fast"]) < float(long["fast"]) < float(long["clean"])
    assert [row["epochs"] for row in loop] == ["1", "2"] and float(loop[0]["seconds"]) < float(loop[1]["seconds"])
    assert "torchattacks" in (tmp_path / "r.svg").read_text(encoding="utf-8")
