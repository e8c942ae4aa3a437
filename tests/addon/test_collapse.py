"""Catastrophic overfitting, on a run that really collapses: one step from the clean image, on enlarged digits."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ams_addon.forgetting  # noqa: F401
import ams_bench.rivals  # noqa: F401
from ams_addon.attacks import PGD, ThreatModel
from ams_addon.methods import PGDAT, AMSPart, AveragingPart, AWPPart
from ams_addon.training import Acceleration, Batches, Part, Pool, Trainer
from ams_addon.training.checks.collapse import Collapse, CollapseCheck
from support import digits, same_state
from trainers import trainer_for

SMALL, Y = digits(1797)
X = F.interpolate(SMALL, size=16, mode="bilinear")


def prone_to_collapse(parts=(), **options):
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 4, 2, 1), nn.BatchNorm2d(16)]
    model = nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(1024, 10))
    return Trainer(
        model,
        PGDAT(PGD(ThreatModel("Linf", 0.2), steps=1, start="clean")),
        parts,
        optimizer=torch.optim.Adam(model.parameters(), 0.003),
        batches=Batches(Pool(X[:1600], Y[:1600]), 50),
        epochs=8,
        validation=(X[1600:], Y[1600:]),
        validate_every=8,
        acceleration=Acceleration(),
        **options,
    )


def test_a_collapse_is_announced_or_undone(caplog):
    left_alone = prone_to_collapse(recover=False).fit()
    assert left_alone[-1]["train_robust"] > 0.45 and left_alone[-1]["val_pgd20"] < 0.08
    assert left_alone[-1]["collapsed"] and "Epoch 8 has overfitted catastrophically" in caplog.text

    recovered = prone_to_collapse().fit()
    assert recovered[-1]["val_pgd20"] > 0.25 and "trained again with a longer attack" in caplog.text
    first = next(number for number, line in enumerate(left_alone) if line.get("collapsed"))
    assert [line["loss"] for line in recovered[:first]] == [line["loss"] for line in left_alone[:first]]
    assert "collapses" not in recovered[first - 1] and recovered[first]["attack_steps"] >= 3
    assert [line["epoch"] for line in recovered] == list(range(1, 9))


def test_a_recovered_run_resumes_with_its_longer_attack(tmp_path):
    def parts():
        return [AMSPart(weight=0.1, interval=2), AveragingPart()]

    def interrupt(line):
        if line.get("collapses"):
            raise KeyboardInterrupt

    unbroken = prone_to_collapse(parts())
    unbroken.fit()
    with pytest.raises(KeyboardInterrupt):
        prone_to_collapse(parts(), folder=tmp_path).fit(on_epoch=interrupt)
    resumed = prone_to_collapse(parts(), folder=tmp_path)
    assert len(resumed.history) < 8
    resumed.fit()
    assert same_state(resumed.step.evaluated_model().state_dict(), unbroken.step.evaluated_model().state_dict())


@pytest.mark.parametrize("alarm_in_epoch", [1, 3])
@pytest.mark.parametrize("key", ["ams", "averaging", "awp", "er", "gcr", "dgc", "ewc", "sat", "te", "forgetting"])
def test_going_back_leaves_no_trace_of_the_lost_epoch(key, alarm_in_epoch, monkeypatch):
    def parts():
        return [Part.registry[key](**({"stages": 2} if key == "forgetting" else {}))]

    expected = trainer_for(parts())
    expected.fit()
    alarms = iter([None] * (alarm_in_epoch - 1) + [Collapse(1, 0)])
    monkeypatch.setattr(CollapseCheck, "run", lambda *_: next(alarms, None))
    monkeypatch.setattr(PGDAT, "strengthen", lambda _: None)
    again = trainer_for(parts())
    again.fit()
    assert same_state(again.step.model.state_dict(), expected.step.model.state_dict())
    assert same_state(again.best_state, expected.best_state)


def test_the_check_changes_nothing_in_a_sound_run(monkeypatch):
    checked = trainer_for([AWPPart()])
    assert not any("collapses" in line for line in checked.fit())
    monkeypatch.setattr(PGDAT, "short_attack", lambda _: None)
    unchecked = trainer_for([AWPPart()])
    unchecked.fit()
    assert same_state(checked.step.model.state_dict(), unchecked.step.model.state_dict())
