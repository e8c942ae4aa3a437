"""Choosing a device and a precision; fp16's narrow range; checkpoints written in the background."""

import copy
import threading
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F

from ams_addon import UserError
from ams_addon.attacks import PGD
from ams_addon.attacks.pgd import input_gradient
from ams_addon.methods import PGDAT, AMSPart
from ams_addon.runtime.engine import Engine
from ams_addon.runtime.hardware import default_device
from ams_addon.storage.checkpoint import Checkpoint
from ams_addon.training import Acceleration
from ams_bench import checking
from ams_bench.devices import backend_for
from pretend import PretendGPU
from support import Net, make_step, same_state, shifted
from trainers import X, trainer_for


@pytest.mark.parametrize(
    ("card", "environment", "expected"),
    [
        ("H100", {}, "cuda:0"),
        ("H100", {"AMS_DEVICE": " CUDA:1"}, "cuda:1"),
        ("H100", {"AMS_DEVICE": "cpu"}, "cpu"),
        ("H100", {"WORLD_SIZE": "2", "LOCAL_RANK": "1"}, "cuda:1"),
        ("mps", {}, "mps"),
        ("mps", {"WORLD_SIZE": "2"}, "cpu"),
    ],
)
def test_the_default_device(card, environment, expected):
    with PretendGPU(card), pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        assert str(default_device()) == expected


@pytest.mark.parametrize(("name", "message"), [("gpu", "must be"), ("cuda:2", "2 GPU"), ("mps", "Apple")])
def test_a_device_that_is_not_there_is_named(name, message):
    with PretendGPU(), pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match=message):
        patch.setenv("AMS_DEVICE", name)
        default_device()


@pytest.mark.parametrize(("has_nccl", "expected"), [(True, "nccl"), (False, "gloo")])
def test_gpus_talk_through_gloo_where_there_is_no_nccl(has_nccl, expected, monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    assert (backend_for(torch.device("cuda")), backend_for(torch.device("cpu"))) == (expected, "gloo")


def test_under_fp16_a_confident_models_gradient_does_not_underflow():
    net = Net().eval()
    labels = net(X[:20]).argmax(1)
    with torch.no_grad():
        net.linear.bias[labels[0]] += 25  # the other classes get about 1e-11
    labels.fill_(labels[0])

    def gradient_through(model):
        return input_gradient(lambda x: F.cross_entropy(model(x), labels), X[:20])

    exact = gradient_through(net)
    assert not gradient_through(Engine(net, half=torch.float16)).any()
    with Engine(net, half=torch.float16).for_attack() as attacked:
        scaled = gradient_through(attacked)
    assert (scaled.sign() == exact.sign()).float().mean() > 0.99 and scaled.dist(exact) < 0.05 * exact.norm()


def test_under_fp16_the_update_is_the_true_one_and_an_overflow_is_skipped():
    def stepped(acceleration, overflow=False):
        torch.manual_seed(0)
        model = Net(batchnorm=False)
        step, batch = make_step(model, PGDAT(shifted), acceleration=acceleration)
        before = model.linear.weight.detach().clone()
        if overflow:
            step.context.scaling.load_state_dict(step.context.scaling.state_dict() | {"scale": 2.0**40})
        step(batch)
        return model.linear.weight.detach() - before, step.context.scaling.state_dict()

    exact, _ = stepped(Acceleration())
    assert stepped(Acceleration(fp16=True))[0].dist(exact) < 0.01 * exact.norm()
    change, scaling = stepped(Acceleration(fp16=True), overflow=True)
    assert not change.any() and scaling["scale"] == 2.0**39


@pytest.mark.filterwarnings("ignore")
def test_the_doctor_finds_the_one_path_that_is_broken(ams, monkeypatch):
    monkeypatch.setattr(checking, "check_paths", partial(checking.check_paths, image_size=8))
    monkeypatch.setattr(PGD, "on", lambda attack, model: lambda x, y: x)
    rows = [line.split("|") for line in ams("doctor --check", fails=True).splitlines() if line.startswith("|")][2:]
    assert len(rows) >= 9 and [row[1].strip() for row in rows if row[-2].strip() != "ok"] == ["PGD.on"]


def test_a_checkpoint_written_in_the_background_holds_its_own_epoch(tmp_path, monkeypatch):
    trained_on, saved, save = threading.Event(), {}, Checkpoint.save

    def late_save(checkpoint, state):
        assert len(state["history"]) > 1 or trained_on.wait(60)
        save(checkpoint, state)

    def read_back(line):
        saved[line["epoch"]] = Checkpoint(tmp_path).load()["model"]

    def on_step():
        if trainer.history:
            trained_on.set()

    expected = {}
    plain = trainer_for([AMSPart(interval=1)], epochs=2)
    plain.fit(on_epoch=lambda line: expected.update({line["epoch"]: copy.deepcopy(plain.step.model.state_dict())}))
    monkeypatch.setattr(Checkpoint, "save", late_save)
    trainer = trainer_for([AMSPart(interval=1)], epochs=2, folder=tmp_path)
    trainer.fit(on_step, read_back, save_in_background=True)
    assert list(saved) == [1, 2] and all(same_state(saved[epoch], expected[epoch]) for epoch in saved)


def test_a_failed_write_in_the_background_stops_the_run(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("disk full")

    monkeypatch.setattr(Checkpoint, "save", fail)
    trainer, reported = trainer_for(folder=tmp_path), []
    with pytest.raises(OSError, match="disk full"):
        trainer.fit(on_epoch=reported.append, save_in_background=True)
    assert not reported and len(trainer.history) == 1
