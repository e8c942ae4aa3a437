"""The attacks of an evaluation, on a pretend GPU."""

import pyautoattack
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ams_adapters.robustbench import evaluate
from ams_addon.attacks import ThreatModel
from ams_addon.evaluation.evaluator import Attack, Evaluator
from ams_addon.evaluation.model import PreparedModel
from ams_addon.runtime.graphs import model as graphed_model
from pretend import PretendGPU
from support import Net
from trainers import X, Y, trainer_for


@pytest.fixture(scope="module")
def net():
    trainer = trainer_for(model=Net(), epochs=8, validation=None)
    trainer.fit()
    return trainer.step.model.eval()


@pytest.fixture
def short_autoattack(monkeypatch):
    def build(*arguments, stock=pyautoattack.AutoAttack, **options):
        suite = stock(*arguments, **options)
        suite.apgd.n_iter = suite.apgd_targeted.n_iter = suite.fab.n_iter = 3
        suite.square.n_queries = 25
        return suite

    monkeypatch.setattr(pyautoattack, "AutoAttack", build)


@pytest.mark.filterwarnings("ignore:Robust accuracy")
@pytest.mark.usefixtures("short_autoattack")
@pytest.mark.parametrize("card", ["H100", "T4", "mps"])
@pytest.mark.parametrize("attack", ["pgd20", "cw20", "transfer-pgd20", "fast", "autoattack"])
def test_each_attack_gives_the_cpus_figure(attack, card, net, caplog):
    def measure(**options):
        surrogate = net if "transfer" in attack else None
        return evaluate(net, (X[300:330], Y[300:330]), eps=0.08, attacks=[attack], surrogate=surrogate, **options)

    expected = measure()
    with PretendGPU(card) as gpu:
        result = measure(device=gpu.kind)
    assert 0.1 < result.worst_case == pytest.approx(expected.worst_case, abs=0.04)
    assert result.findings == expected.findings and "without" not in caplog.text
    assert (gpu.replays > 0) == (card != "mps")


def test_a_replayed_pass_launches_few_kernels_and_never_waits(net, monkeypatch):
    monkeypatch.setattr(graphed_model, "CALLS_THAT_REPAY_A_CAPTURE", 1)
    with PretendGPU() as gpu, PreparedModel(net, X, device="cuda") as model:
        x = X[:20].cuda().requires_grad_()
        for _ in range(2):
            kernels, waits = gpu.kernels, gpu.waits.total()
            torch.autograd.grad(model.exact(x).sum(), x)
        assert gpu.kernels - kernels <= 6 and gpu.waits.total() == waits


class Threshold(nn.Module):
    """Class 0 above a brightness that TF32 cannot represent."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.ones(1, 1, 1, 1))

    def forward(self, x):
        margin = F.conv2d(x, self.weight).mean((1, 2, 3)) - (0.5 + 2**-14)
        return 1000 * torch.stack([margin, -margin], 1)


def test_an_image_broken_only_by_rounding_is_attacked_again():
    def first_point_that_fails(evaluator, chunk):
        point = chunk.x
        while evaluator.model.exact(point).argmax(1).eq(0).all():
            point = point - 2**-13
        return point

    def run(evaluator, rows):
        return evaluator.survivors("descent", lambda chunk: first_point_that_fails(evaluator, chunk), rows)

    x, y = torch.full((2, 1, 4, 4), 0.5 + 2**-10), torch.zeros(2, dtype=torch.long)
    with PretendGPU(tf32=True), PreparedModel(Threshold(), x, device="cuda") as model:
        evaluator = Evaluator(model, x, y, ThreatModel(eps=0.01))
        stopped_at = first_point_that_fails(evaluator, type("Chunk", (), {"x": x.cuda()}))
        assert model.logits(stopped_at).argmax(1).eq(0).all()
        evaluator.run(Attack("descent", "", run))
    assert evaluator.result.accuracy == {"clean": 1, "descent": 0}


@pytest.mark.filterwarnings("ignore:Robust accuracy")
def test_the_callers_choice_of_tf32_is_accepted_and_kept(net):
    matmul = torch.backends.cuda.matmul
    previous, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert evaluate(net, (X[:20], Y[:20]), eps=0.05, attacks=["pgd3"]).accuracy["clean"] > 0.5
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = previous
