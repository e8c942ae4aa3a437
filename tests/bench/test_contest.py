"""The benchmark of attacks, and the rival in it."""

import pytest
import torch

from ams_addon.attacks import ThreatModel
from ams_bench.speed.attacks.contest import RIVAL, hold_contest
from ams_bench.speed.attacks.relaxation import constraint_relaxation
from problems import linear_problem


def test_the_rival_finds_the_closed_form_and_stays_in_the_ball():
    model, x, y, eps, robust = linear_problem(3, "Linf", 200)  # with three classes it tries every target
    found = constraint_relaxation(model, x, y, eps)
    assert ThreatModel("Linf", eps).contains(found, x).all()
    assert torch.equal(model(found).argmax(1) == y, torch.tensor(robust))


@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_a_contest_counts_images_and_passes(norm):
    model, x, y, eps, robust = linear_problem(2, norm, 400)
    entries = hold_contest(["fast", "pgd20", RIVAL], model, x, y, ThreatModel(norm, eps), turns=2)
    assert (RIVAL in entries) == (norm == "Linf")
    assert {entry.robust for name, entry in entries.items() if name != "pgd20"} == {robust.sum()}
    assert entries["pgd20"].passes > 41 * 400  # twenty steps and a verdict for each image, and then the checks
