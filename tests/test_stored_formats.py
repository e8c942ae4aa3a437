"""What a released version wrote must open in every later one. Never regenerate `stored/`: add to it."""

import shutil
from pathlib import Path

import pytest
import torch

from ams_adapters.weights import load_model
from ams_addon import StageTeacherBank
from ams_bench.recipes.schema import make_config
from ams_bench.report.page import write_report
from ams_bench.runs.folder import Run
from ams_bench.runs.results import stored_results
from ams_bench.training.job import train
from support import Net, digits

STORED = Path(__file__).parent / "stored" / "v1"
X, _ = digits(4)
EXPECTED = torch.load(STORED / "expected.pt", weights_only=True)


def test_a_banks_state():
    bank = StageTeacherBank(Net())
    bank.load_state_dict(torch.load(STORED / "bank.pt", weights_only=True))
    torch.testing.assert_close(bank(X), EXPECTED["bank"])
    assert (bank.epoch, bank.interval) == (5, 2)


def test_weights_results_and_the_log(tmp_path):
    run = Run.open(STORED / "run")
    torch.testing.assert_close(load_model(run.weights_path("best"))(X), EXPECTED["best"], atol=1e-4, rtol=1e-4)
    assert stored_results(run)[0].evaluation.accuracy == pytest.approx(EXPECTED["accuracy"])
    write_report([run.folder], tmp_path / "page.html")
    assert "FAA" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_an_unfinished_run_resumes(digits_file, tmp_path):
    run = Run.open(shutil.copytree(STORED / "run", tmp_path / "run"))
    before = run.history
    after = train(make_config(run.config.settings() | {"data": digits_file}), run.folder).history
    assert after[:1] == before and after[1]["teachers"] == 1 and Run.open(run.folder).finished
