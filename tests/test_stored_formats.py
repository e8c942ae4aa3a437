"""What a released version wrote must open in every later one. Never regenerate `stored/`: add to it."""

import shutil
from pathlib import Path

import pytest
import torch

from ams_adapters.datasets import load_dataset
from ams_adapters.weights import load_model
from ams_addon import StageTeacherBank
from ams_bench.recipes.pieces import read_recipe
from ams_bench.report.page import write_report
from ams_bench.runs.folder import Run
from ams_bench.runs.lineage import lineage_of
from ams_bench.runs.results import stored_results
from ams_bench.training.configuring import configure
from ams_bench.training.job import train
from support import Net, digits

STORED = Path(__file__).parent / "stored"
X, _ = digits(4)
EXPECTED = {name: torch.load(STORED / name / "expected.pt", weights_only=True) for name in ("v1", "v2")}


def test_a_banks_state():
    bank = StageTeacherBank(Net())
    bank.load_state_dict(torch.load(STORED / "v1" / "bank.pt", weights_only=True))
    torch.testing.assert_close(bank(X), EXPECTED["v1"]["bank"])
    assert (bank.epoch, bank.interval) == (5, 2)


@pytest.mark.parametrize("version", EXPECTED)
def test_weights_results_and_the_log(version, tmp_path):
    run, expected = Run.open(STORED / version / "run"), EXPECTED[version]
    torch.testing.assert_close(load_model(run.folder)(X), expected["best"], atol=1e-4, rtol=1e-4)
    assert stored_results(run)[0].evaluation.accuracy == pytest.approx(expected["accuracy"])
    (row,) = write_report([run.folder], tmp_path / "page.html").table.rows
    assert row[2] == pytest.approx(100 * expected["accuracy"]["clean"])
    assert ("training images unknown" in row[-1]) == (version == "v1") and "test data not at hand" in row[-1]
    assert ("<p>Final average accuracy " in (tmp_path / "page.html").read_text(encoding="utf-8")) == (version == "v1")


@pytest.mark.parametrize("version", EXPECTED)
def test_an_unfinished_run_resumes(version, digits_file, tmp_path):
    run = Run.open(shutil.copytree(STORED / version / "run", tmp_path / "run"))
    before = run.history
    recipe = read_recipe(str(run.folder / "config.yaml"), [f"data={digits_file}"])
    resumed = train(configure(recipe, run.folder), run.folder)
    assert resumed.history[:1] == before and resumed.history[1]["teachers"] == 1 and resumed.finished


def test_what_a_version_1_run_saw_is_worked_out_from_its_data(digits_file, tmp_path):
    run = Run.open(shutil.copytree(STORED / "v1" / "run", tmp_path / "run"))
    dataset = load_dataset(None, digits_file)
    lineage = lineage_of(run.weights("best"), run, dataset)
    assert lineage.complete and (len(lineage.trained), len(lineage.held_out)) == (180, 20)
    assert lineage.has_seen(dataset.train.ids()).all() and not lineage.has_seen(dataset.test.ids()).any()
