"""Two real processes: graphs that hold collectives, and a rank that fails."""

import os
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ams_addon.methods import AMSPart, AWPPart
from ams_addon.runtime import ranks
from ams_addon.training import Acceleration, Batches, Part, Pool
from pretend import PretendGPU
from support import Net, same_state, slow
from terminal import SMALL
from trainers import X, Y, trainer_for

ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}


def observe():
    """Each run's weights, and whether it kept its graph. The pretend GPU records gloo as a real one does NCCL."""
    seen = {}
    with PretendGPU(), mock.patch.object(ranks, "can_be_captured", lambda: True):
        for name, graph in [("eager", False), ("replayed", True), ("failed", True)]:
            torch.manual_seed(0)
            options = {"batches": Batches(Pool(X[:130], Y[:130]), 20), "epochs": 2, "validation": None}
            parts = [AWPPart(), AMSPart(interval=1), *([SpoilsCapture()] if name == "failed" else [])]
            trainer = trainer_for(parts, Net().cuda(), acceleration=Acceleration(graph=graph), **options)
            trainer.fit()
            weights = {key: value.cpu() for key, value in trainer.step.model.state_dict().items()}
            seen[name] = (weights, trainer.step.acceleration.graph)
    return seen


class SpoilsCapture(Part):
    def edit_loss(self, result):
        if torch.cuda.is_current_stream_capturing() and dist.get_rank() == 1:
            result.loss.item()


if __name__ == "__main__":
    dist.init_process_group("gloo", f"file://{sys.argv[2]}/rendezvous", world_size=2, rank=int(sys.argv[1]))
    torch.save(observe(), f"{sys.argv[2]}/{sys.argv[1]}.pt")
    dist.destroy_process_group()


def test_a_method_that_communicates_keeps_its_graph_or_loses_it_on_every_rank(tmp_path):
    workers = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path], env=ENVIRONMENT) for rank in (0, 1)]
    assert [worker.wait(timeout=200) for worker in workers] == [0, 0]
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    for seen in (first, second):
        assert [has_graph for _, has_graph in seen.values()] == [False, True, False]
        assert all(same_state(weights, first["eager"][0]) for weights, _ in seen.values())


# Rank 0 is stuck, as it would be in one of NCCL's collectives, when rank 1 ends.
FAILING_MODEL = """
import os, signal, time
from support import Net

class Fails(Net):
    def forward(self, x):
        if self.training and os.environ["RANK"] == "1":
            {failure}
        if self.training:
            time.sleep(600)
        return super().forward(x)

def build(num_classes):
    return Fails(num_classes)
"""


@pytest.mark.parametrize("failure", ["raise ZeroDivisionError", slow("os.kill(os.getpid(), signal.SIGKILL)")])
def test_a_rank_that_fails_ends_the_others_without_a_launcher(failure, digits_file, tmp_path):
    (tmp_path / "net.py").write_text(FAILING_MODEL.format(failure=failure))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    line = f"train images-pgd --data {digits_file} {SMALL} --set model=net.py:build --set accelerate=false --out run"
    command = [sys.executable, "-m", "ams_bench", *line.split()]
    stuck, failing = (
        subprocess.Popen(command, cwd=tmp_path, env=ENVIRONMENT | world | {"RANK": rank}, stderr=subprocess.PIPE)
        for rank in "01"
    )
    try:
        failing.communicate(timeout=120)
        assert b"rank 1 has ended" in stuck.communicate(timeout=60)[1]
        assert failing.returncode and stuck.returncode
    finally:
        stuck.kill()
        failing.kill()
