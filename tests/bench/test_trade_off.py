"""A gain that was bought with clean accuracy, or that the baseline had on its way."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from ams_bench.runs.folder import Run
from ams_bench.runs.results import stored_results
from terminal import SMALL, digit_arrays

PAID = "final checkpoint paid for its 20.0 robust points with 10.0 of clean accuracy"
MATCHED = "the run without AMS was as accurate and as robust as this {} checkpoint after epoch {}"


def as_if(name, clean, robust, path, best_epoch=3):
    """Gives a run these counts among its 200 test images, and this path of (clean, robust) on the validation images."""
    run = Run.open(Path(name))
    results = stored_results(run)
    shutil.rmtree(run.folder / "evaluations")
    correct = {"clean": np.arange(200) < clean, "pgd2": np.arange(200) < robust}
    for result in results:
        replace(result, evaluation=replace(result.evaluation, correct=correct, findings=[])).add_to(run)
    points = [{"val_clean": x, "val_pgd20": y, "best_epoch": best_epoch} for x, y in path]
    run.write_history([line | point for line, point in zip(run.history, points, strict=True)])
    run.mark_finished()


@pytest.mark.filterwarnings("ignore")
def test_a_verdict_has_reservations_only_where_they_are_due(ams):
    np.savez("d.npz", **digit_arrays(200, 200))
    for name, recipe in (("a", "images-pgd"), ("b", "images-pgd-ams")):
        ams(f"train {recipe} --data d.npz {SMALL} --out {name}")
    ams("eval a b --attacks pgd2")
    history = Run.open(Path("b")).history
    assert history[-1]["best_epoch"] == 1 + np.argmax([line["val_pgd20"] for line in history])

    as_if("a", 180, 60, [(0.6, 0.5), (0.8, 0.5), (0.9, 0.3)])
    as_if("b", 160, 100, [(0.5, 0.4), (0.7, 0.6), (0.8, 0.5)], best_epoch=2)
    printed = ams("report a b")
    assert PAID in printed and PAID in Path("report.html").read_text(encoding="utf-8")
    assert MATCHED.format("final", 2) in printed and "as this best checkpoint" not in printed

    as_if("b", 180, 100, [(0.5, 0.4), (0.6, 0.5), (0.9, 0.5)], best_epoch=2)
    printed = ams("report a b")
    assert MATCHED.format("best", 1) in printed and "as this final checkpoint" not in printed and "paid" not in printed

    as_if("b", 160, 60, [(0.5, 0.4), (0.6, 0.5), (0.7, 0.3)])
    assert not {"paid", "validation,"} & set(ams("report a b").split())
