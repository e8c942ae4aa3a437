"""What a pretend GPU cannot see: real capture, streams and the compiler."""

import pytest
import torch

from ams_addon import StageTeacherBank
from ams_addon.methods import AMSPart, AWPPart
from ams_addon.training import Acceleration, Batches, Pool
from ams_bench.checking import check_paths
from support import Net
from trainers import X, Y, trainer_for

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("default")]


def losses(model, acceleration):
    parts = [AWPPart(), AMSPart(interval=1)]
    trainer = trainer_for(parts, model.cuda(), batches=Batches(Pool(X[:300], Y[:300]), 30), acceleration=acceleration)
    return [line["loss"] for line in trainer.fit()], trainer.step.acceleration


def seeded(build):
    torch.manual_seed(0)
    return build()


class FailsToCapture(Net):
    def forward(self, x):
        if torch.cuda.is_current_stream_capturing():
            x.sum().item()
        return super().forward(x)


@pytest.mark.parametrize("build", [Net, FailsToCapture])
def test_a_graph_or_its_failure_leaves_the_result_as_it_was(build):
    eager, _ = losses(seeded(build), Acceleration())
    replayed, acceleration = losses(seeded(build), Acceleration(graph=True))
    assert replayed == pytest.approx(eager, rel=0.01) and acceleration.graph == (build is Net)


@pytest.mark.parametrize("options", [{}, {"offload": True}, {"teachers_per_step": 1, "dtype": torch.float16}], ids=str)
def test_replayed_teachers_equal_eager_ones(options, caplog):
    model = Net().cuda()
    eager, replayed = (StageTeacherBank(model, 1, graph=on, **options) for on in (False, True))
    for epoch in range(3):
        model(X[epoch::3].cuda())  # moves BatchNorm's statistics
        eager.end_epoch()
        replayed.end_epoch()
        assert all(torch.allclose(eager(x), replayed(x), atol=1e-3) for x in X[:300].cuda().split(10))
    assert not caplog.text


def test_every_accelerated_path_agrees_with_the_plain_one():
    assert [finding for finding in check_paths(torch.device("cuda", 0)) if not finding.is_sound] == []
