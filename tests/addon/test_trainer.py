import copy
import os
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ams_addon.attacks import PGD, ThreatModel
from ams_addon.forgetting import ForgettingTracker, forgetting_scores
from ams_addon.methods import PGDAT, AMSPart
from ams_addon.training import Acceleration, Batches, Pool, Schedule, Trainer
from ams_addon.training.stopping import Stopped
from support import Net, digits, same_state

X, Y = digits(400)
THREAT = ThreatModel("Linf", 0.05)


def trainer_for(parts=(), model=None, lr=0.1, **options):
    torch.manual_seed(0)
    model = model or Net(dropout=0.1)
    defaults = {"batches": Batches(Pool(X[:300], Y[:300]), 50), "epochs": 4, "validation": (X[300:], Y[300:])}
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    return Trainer(model, PGDAT(PGD(THREAT, 2)), parts, optimizer=optimizer, schedule=Schedule(), **defaults | options)


def test_it_learns_logs_and_keeps_the_best_epoch():
    trainer, states = trainer_for([AMSPart(interval=2)], epochs=6), []
    random_state = torch.get_rng_state()
    history = trainer.fit(on_epoch=lambda _: states.append(copy.deepcopy(trainer.step.model.state_dict())))
    assert [line["teachers"] for line in history] == [0, 0, 1, 1, 2, 2]
    assert history[-1]["val_clean"] > history[-1]["val_pgd20"] > 0.5 and history[0]["train_images"] == 300
    scores = [line["val_pgd20"] for line in history]
    assert same_state(trainer.best_state, states[scores.index(max(scores))])
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("part", [AMSPart(weight=0, interval=1), ForgettingTracker(stages=2, size=50)])
def test_idle_ams_and_the_tracker_leave_training_bit_identical(part):
    plain, other = trainer_for(), trainer_for([part])
    plain.fit(), other.fit()
    assert same_state(plain.step.model.state_dict(), other.step.model.state_dict())


def test_any_data_loader_will_do(caplog):
    loader = DataLoader(TensorDataset(X[:301], Y[:301].int()), batch_size=50, shuffle=True)
    history = trainer_for(batches=loader).fit()
    assert history[-1]["val_clean"] > 0.5 and history[-1]["train_images"] == 300 and "batch of one" in caplog.text


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_cleanly_and_the_run_resumes_exactly(tmp_path, number):
    unbroken, first = trainer_for([AMSPart(interval=1)]), trainer_for([AMSPart(interval=1)], folder=tmp_path)
    unbroken.fit()
    handler, steps = signal.getsignal(number), iter(range(100))
    with pytest.raises(Stopped, match="Epoch 2 is saved"):
        first.fit(on_step=lambda: next(steps) == 14 and os.kill(os.getpid(), number))
    written = (tmp_path / "frozen" / "ams-teacher-1.pt").stat().st_mtime_ns
    resumed = trainer_for([AMSPart(interval=1)], folder=tmp_path, acceleration=Acceleration())
    assert resumed.step.acceleration == first.step.acceleration
    resumed.fit()
    assert same_state(resumed.step.model.state_dict(), unbroken.step.model.state_dict())
    assert (tmp_path / "frozen" / "ams-teacher-1.pt").stat().st_mtime_ns == written
    assert signal.getsignal(number) == handler


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path):
    def fill_the_disk(record):
        if record["epoch"] == 2:
            (tmp_path / "checkpoint.pt.partial").symlink_to("/dev/full")

    if not os.path.exists("/dev/full"):  # noqa: PTH110
        pytest.skip("needs /dev/full")
    with pytest.raises(OSError, match="disk full"):
        trainer_for([AMSPart(interval=1)], folder=tmp_path).fit(on_epoch=fill_the_disk)
    resumed = trainer_for([AMSPart(interval=1)], folder=tmp_path)
    assert len(resumed.history) == 2 and len(resumed.fit()) == 4


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path):
    trainer = trainer_for(folder=tmp_path)
    with pytest.raises(FloatingPointError, match=r"epoch 2. Epoch 1 is saved"):
        trainer.fit(on_epoch=lambda _: trainer.step.model.linear.bias.data.fill_(torch.inf))
    assert trainer_for(folder=tmp_path).step.model.linear.bias.isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": Batches(Pool(4 * X - 2, Y))}, "normalise inside the model"),
        ({"batches": Batches(Pool(X, Y + 1))}, "10 is not a class"),
        ({"model": nn.Sequential(Net(), nn.Softmax(1))}, "probabilities"),
    ],
)
def test_faults_are_named_before_training(options, message):
    with pytest.raises(ValueError, match=message):
        trainer_for(**options)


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
