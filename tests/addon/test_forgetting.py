"""The forgetting tracker."""

import copy

import pytest

from ams_addon.forgetting import ForgettingTracker, forgetting_scores
from ams_addon.training import Acceleration
from support import Net
from trainers import trainer_for


def test_forgetting_scores_of_a_worked_example():
    final = [0.8836, 0.9143, 0.8921, 0.9065, 0.9021]
    scores = forgetting_scores([*([1.0] * stage for stage in range(1, 5)), final])
    assert scores == pytest.approx({"faa": 0.8997, "ff": 0.1009, "ff_tabulated": 0.1003}, abs=5e-5)


def test_the_tracker_scores_each_stages_examples_with_each_later_model():
    tracker, models = ForgettingTracker(stages=2, size=600), []
    trainer = trainer_for([tracker], acceleration=Acceleration())
    trainer.fit(on_epoch=lambda _: models.append(copy.deepcopy(trainer.step.model).eval()))
    expected = [
        [(models[epoch - 1](x).argmax(1) == y).float().mean().item() for x, y in tracker.sets[:stage]]
        for stage, epoch in ((1, 2), (2, 4))
    ]
    assert tracker.matrix() == expected and 0 < len(tracker.sets[0][1]) < len(tracker.sets[1][1]) < 600
    for example in tracker.forgotten():
        assert [int(p.argmax()) == example["label"] for p in example["probabilities"]] == [True, False]


def test_the_tracker_keeps_only_what_was_right_when_it_was_made():
    tracker = ForgettingTracker(stages=1, size=300)
    trainer_for([tracker], Net(batchnorm=False), lr=0.0, epochs=1, acceleration=Acceleration()).fit()
    assert tracker.matrix() == [[1.0]]
