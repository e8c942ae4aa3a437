"""A trainer's folder: it resumes its own run exactly, and no other."""

import errno
import os
import signal

import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from ams_addon import UserError
from ams_addon.attacks import PGD, ThreatModel
from ams_addon.methods import PGDAT, AMSPart
from ams_addon.training import Acceleration, Batches, Pool, Schedule, Stopped, Trainer
from support import Net, same_state
from trainers import THREAT, X, Y, trainer_for


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_cleanly_and_the_run_resumes_exactly(tmp_path, number):
    unbroken, first = trainer_for([AMSPart(interval=1)]), trainer_for([AMSPart(interval=1)], folder=tmp_path)
    unbroken.fit()
    handler, steps = signal.getsignal(number), iter(range(100))
    with pytest.raises(Stopped, match="Epoch 2 is saved"):
        first.fit(on_step=lambda: next(steps) == 14 and os.kill(os.getpid(), number))
    (teacher,) = tmp_path.glob("frozen/ams-teacher-1-*.pt")
    written = teacher.stat().st_mtime_ns
    resumed = trainer_for([AMSPart(interval=1)], folder=tmp_path, acceleration=Acceleration())
    assert resumed.step.acceleration == first.step.acceleration
    resumed.fit()
    assert same_state(resumed.step.model.state_dict(), unbroken.step.model.state_dict())
    assert teacher.stat().st_mtime_ns == written
    assert signal.getsignal(number) == handler


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path):
    trainer = trainer_for(folder=tmp_path)
    with pytest.raises(FloatingPointError, match=r"epoch 2. Epoch 1 is saved"):
        trainer.fit(on_epoch=lambda _: trainer.step.model.linear.bias.data.fill_(torch.inf))
    assert trainer_for(folder=tmp_path).step.model.linear.bias.isfinite().all()


def stop_after(epoch):
    def on_epoch(line):
        if line["epoch"] == epoch:
            raise KeyboardInterrupt

    return on_epoch


def interrupt(trainer, epoch):
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(on_epoch=stop_after(epoch))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"lr": 0.01}, "optimizer.lr was 0.1, now 0.01"),
        (lambda: {"epochs": 6}, "epochs was 4, now 6"),
        (lambda: {"threat": ThreatModel("Linf", 0.1)}, "eps was 0.05, now 0.1"),
        (lambda: {"parts": [AMSPart(weight=2)]}, "ams.weight was 0.5, now 2"),
        (lambda: {"batches": Batches(Pool(X[:300], Y[:300].flip(0)), 50)}, "other training labels"),
        (lambda: {"batches": Batches(Pool(X[100:], Y[:300]), 50)}, "other training images"),
        (lambda: {"model": Net(dropout=0.1)}, "other weights"),
    ],
)
def test_another_run_in_the_same_folder_is_refused_with_the_difference(tmp_path, change, message):
    trainer_for([AMSPart()], folder=tmp_path).fit()
    with pytest.raises(UserError, match=message):
        trainer_for(**{"parts": [AMSPart()]} | change(), folder=tmp_path)
    assert len(trainer_for([AMSPart()], folder=tmp_path).history) == 4


def test_a_data_loaders_content_is_known_too(tmp_path):
    def loader(labels):
        return DataLoader(list(zip(X[:100], labels[:100], strict=True)), 50, shuffle=True)

    interrupt(trainer_for(batches=loader(Y), folder=tmp_path), 1)
    with pytest.raises(UserError, match="other training labels"):
        trainer_for(batches=loader(Y.flip(0)), folder=tmp_path)
    assert len(trainer_for(batches=loader(Y), folder=tmp_path).fit()) == 4


@pytest.mark.parametrize("with_torch", [False, True])
def test_a_new_trainer_on_the_same_optimiser_has_the_unbroken_runs_rates(tmp_path, with_torch):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    schedule = lr_scheduler.MultiStepLR(optimizer, [2, 3]) if with_torch else Schedule()

    def trainer():
        options = {"batches": Batches(Pool(X, Y), 100), "epochs": 4, "schedule": schedule, "folder": tmp_path}
        return Trainer(model, PGDAT(PGD(THREAT, 1)), optimizer=optimizer, **options)

    interrupt(trainer(), 3)
    assert [line["lr"] for line in trainer().fit()] == pytest.approx([0.1, 0.1, 0.01, 0.001])


def test_the_users_files_in_the_folder_are_left_alone(tmp_path):
    mine = [
        tmp_path / name for name in ("frozen/backbone.pt", "frozen/best-1.pt", "frozen/ams-teacher-1.pt", "x.partial")
    ]
    (tmp_path / "frozen").mkdir()
    for path in mine:
        path.write_text("mine")
    trainer_for([AMSPart(max_teachers=1)], folder=tmp_path).fit()
    assert [path.read_text() for path in mine] == ["mine"] * 4 and len(list(tmp_path.glob("frozen/*"))) == 5

    (tmp_path / "other").mkdir()
    torch.save({"model": Net().state_dict()}, tmp_path / "other/checkpoint.pt")
    with pytest.raises(UserError, match="not a checkpoint of ours"):
        trainer_for(folder=tmp_path / "other")


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
        trainer = trainer_for([AMSPart(interval=1)], folder=tmp_path)
        trainer.fit(on_epoch=lambda line: line["epoch"] == 2 and patch.setattr(os, "fsync", no_space))
    resumed = trainer_for([AMSPart(interval=1)], folder=tmp_path)
    assert len(resumed.history) == 2 and len(resumed.fit()) == 4
