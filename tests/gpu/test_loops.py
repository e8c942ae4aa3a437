"""AMS and the attacks in other people's loops, on a pretend GPU."""

import copy

import numpy as np
import pytest
import torch
import torchattacks
from torch.nn import functional as F

from ams_adapters.art import with_ams
from ams_adapters.lightning import AMSCallback
from ams_adapters.timm import create_model
from ams_adapters.torchattacks import wrap_attack
from ams_addon import AMS, StageTeacherBank, UserError
from ams_addon.attacks import NFGSM, PGD, ThreatModel
from hosts import ART_TRAINERS, EPS, Module, classifier, lightning_fit
from pretend import PretendGPU
from support import Net, digits, shifted

X, Y = digits(120)
THREAT = ThreatModel(eps=EPS)


def waits_in(gpu, work):
    before = gpu.waits.copy()
    work()
    return gpu.waits - before


@pytest.mark.parametrize("card", ["H100", "mps"])
@pytest.mark.parametrize("options", [{}, {"offload": True}, {"teachers_per_step": 1, "offload": True}], ids=str)
def test_after_its_first_steps_the_loss_reads_nothing(options, card):
    with PretendGPU(card) as gpu:
        model, x, y = Net().to(gpu.kind), X[:8].to(gpu.kind), Y[:8].to(gpu.kind)
        ams = AMS(model, interval=1, **options)
        for _ in range(3):
            ams.end_epoch()
            waits = [waits_in(gpu, lambda: ams.loss(x, model(x), y).backward()) for _ in range(16)]
        assert not waits[-1] or (card == "mps" and options)  # whose memory cannot be pinned


@pytest.mark.parametrize("options", [{}, {"offload": True}, {"teachers_per_step": 1}, {"max_teachers": 2}], ids=str)
def test_teachers_are_replayed_to_the_eager_bits(options, caplog):
    with PretendGPU() as gpu:
        model = Net().cuda()
        eager, replayed = (StageTeacherBank(model, 1, graph=on, **options) for on in (False, True))
        for epoch in range(3):
            model(X[epoch::3].cuda())  # moves BatchNorm's statistics
            eager.end_epoch()
            replayed.end_epoch()
            assert all(torch.equal(eager(x), replayed(x)) for x in X.cuda().split(8))
        x, launches, replays = X[:8].cuda(), gpu.kernels, gpu.replays
        count = len(replayed(x))
        assert gpu.replays - replays == count and gpu.kernels - launches <= 2 * count + 1 and not caplog.text
        assert len(copy.deepcopy(replayed)(x)) == count


def test_replayed_teachers_follow_a_cast_of_the_student():
    with PretendGPU():
        model, x = Net().cuda(), X[:8].cuda()
        bank = StageTeacherBank(model, 1)
        bank.end_epoch()
        before = [bank(x) for _ in range(6)][-1]
        model.double()
        after = [bank(x.double()) for _ in range(6)][-1]
        assert after.dtype == torch.float64 and torch.allclose(after.float(), before, atol=1e-5)


def test_a_stray_label_in_a_later_step_is_still_reported():
    with PretendGPU():
        model, x, y = Net().cuda(), X[:8].cuda(), Y[:8].cuda()
        ams = AMS(model, interval=1)
        ams.end_epoch()
        for labels in (y, y, y, y, y + 5, y):
            assert ams.loss(x, model(x), labels).isfinite()
        with pytest.raises(UserError, match="labels of this epoch"):
            ams.end_epoch()


def test_add_to_keeps_to_its_budget():
    with PretendGPU() as gpu:
        model, x, y = Net().cuda(), X[:8].cuda(), Y[:8].cuda()
        ams = AMS(model, interval=1, watch=True)
        ams.end_epoch()

        def step():
            ams.add_to(model(x).square().mean() + F.cross_entropy(model(shifted(x, y)), y), x, y).backward()

        waits = [waits_in(gpu, step) for _ in range(5)]
    assert waits[-1].total() <= 3  # telling two passes apart takes their values


ATTACKS = {
    "PGD.on": lambda model: PGD(THREAT, steps=2).on(model),
    "NFGSM.on": lambda model: NFGSM(THREAT).on(model),
    "PGD": lambda model: wrap_attack(torchattacks.PGD(model, EPS, EPS / 2, 2), fast=True),
    "PGDL2": lambda model: wrap_attack(torchattacks.PGDL2(model, 0.5, 0.3, 2), fast=True),
    "TPGD": lambda model: wrap_attack(torchattacks.TPGD(model, EPS, EPS / 2, 2), fast=True),
}


@pytest.mark.parametrize("device", ["cuda", "cuda:1"])
@pytest.mark.parametrize("kind", ATTACKS)
def test_a_fast_attack_is_replayed_without_waiting(kind, device, caplog):
    with PretendGPU() as gpu:
        model, x, y = Net().to(device), X[:8].to(device), Y[:8].to(device)
        attack = ATTACKS[kind](model)
        waits = [waits_in(gpu, lambda: attack(x, y)) for _ in range(5)]
        replays = gpu.replays
        first, second = attack(x, y), attack(x, y)
        assert gpu.replays == replays + 2 and not waits[-1] and not caplog.text
        assert first.device == x.device and not torch.equal(first, second)  # each has its own random start
        assert F.cross_entropy(model.eval()(first), y) > F.cross_entropy(model(x), y)


def test_a_timm_model_trains_with_a_stock_attack():
    with PretendGPU() as gpu:
        model = create_model("test_resnet", image_size=8, in_chans=1, drop_path_rate=0.2)
        attack = wrap_attack(torchattacks.PGD(model, EPS, EPS, 1))  # built before the model moves
        ams = AMS(model.cuda(), interval=1)
        x, y = X[:8].cuda(), Y[:8].cuda()
        ams.end_epoch()

        def step():
            x_adv = attack(x, y)
            ams.loss(x_adv, model(x_adv), y).backward()

        assert not [waits_in(gpu, step) for _ in range(5)][-1]
        assert all(parameter.grad.is_cuda for parameter in model.parameters())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ART_TRAINERS)
def test_arts_fast_attack_gets_its_graph(kind, caplog, tmp_path):
    with PretendGPU() as gpu:
        trainer = with_ams(ART_TRAINERS[kind](classifier(preprocessing=(0, 1)), tmp_path), interval=1, fast=True)
        trainer.fit(X.numpy()[:104], np.eye(10, dtype=np.float32)[Y[:104]], batch_size=4, nb_epochs=2)
        assert trainer.ams.teacher_logits.is_cuda
    assert "without a CUDA graph" not in caplog.text and (gpu.replays > 45 or kind == "fbf")


@pytest.mark.filterwarnings("ignore")
def test_lightnings_teachers_follow_the_student():
    with PretendGPU():
        module, callback = Module(), AMSCallback(interval=1)
        lightning_fit(module, 3, [callback], accelerator="cuda")
        assert callback.ams.teacher_logits.is_cuda and len(callback.ams.teacher_logits) == 2
