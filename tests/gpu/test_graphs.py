"""A capture is used only once it has proved itself, and a failed one does no harm."""

import gc
import random
import weakref
from itertools import count

import pytest
import torch

from ams_addon.attacks import PGD, ThreatModel
from ams_addon.methods import AMSPart, AWPPart
from ams_addon.runtime.graphs import GraphedModel, model
from ams_addon.training import Acceleration, Batches, Part, Pool
from pretend import PretendGPU
from pretend.graphs import Graph
from support import Net, same_state
from trainers import X, Y, trainer_for


def trained(build=Net, parts=(), device="cuda", graph=True, **options):
    torch.manual_seed(0)
    random.seed(0)
    defaults = {"batches": Batches(Pool(X[:60], Y[:60]), 10), "epochs": 2, "validation": None, "recover": False}
    trainer = trainer_for(parts, build().to(device), acceleration=Acceleration(graph=graph), **defaults | options)
    trainer.fit()
    return trainer


def weights(trainer):
    return trainer.step.model.state_dict()


@pytest.mark.parametrize("device", ["cuda", "cuda:1"])
def test_proving_a_capture_leaves_no_trace(device):
    with PretendGPU() as gpu:
        eager, replayed = (trained(lambda: Net(dropout=0.2), [AWPPart()], device, graph) for graph in (False, True))
        assert same_state(weights(eager), weights(replayed))
        assert replayed.step.graphed.captures == 1 and replayed.step.acceleration.graph
        assert gpu.replays == 2 + 9  # the proof, and every step after the warm-up


def test_a_seed_reaches_a_gpu_that_is_not_the_current_one():
    with PretendGPU():
        first = trained(device="cuda:1", graph=False)
        torch.rand(1, device="cuda:1")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "manual_seed", torch.default_generator.manual_seed)
            assert same_state(weights(first), weights(trained(device="cuda:1", graph=False)))


class Waits(Net):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class FailsToCapture(Net):
    def forward(self, x):
        if torch.cuda.is_current_stream_capturing():
            x.sum().item()
        return super().forward(x)


class DrawsOnTheHost(Net):
    def forward(self, x):
        return super().forward(x) * (random.uniform(0.9, 1.1) if self.training else 1)


class DiffersInAGraph(Net):
    def forward(self, x):
        return super().forward(x) * (1.2 if torch.cuda.is_current_stream_capturing() else 1)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (Waits, "test_graphs.py:"),
        (FailsToCapture, "during capture"),
        (DrawsOnTheHost, "drawn on the CPU"),
        (DiffersInAGraph, "differs from the eager"),
        (Net, "same result for another batch"),
    ],
)
def test_after_a_failure_the_run_is_the_eager_one(build, reason, caplog, monkeypatch):
    if build is Net:
        monkeypatch.setattr(Graph, "replay", lambda self: None)
        monkeypatch.setattr(Graph, "undo", lambda self: None)  # so it even holds the right gradients, once
    with PretendGPU() as gpu:
        parts = [] if build is Net else [AWPPart()]
        eager, fallen_back = (trained(build, parts, graph=graph) for graph in (False, True))
        assert build is Net or same_state(weights(eager), weights(fallen_back))
        assert not fallen_back.step.acceleration.graph and gpu.stream is None and not gpu.unfinished_pools
        assert len(caplog.messages) == 1 and "without a CUDA graph" in caplog.text and reason in caplog.text


def test_a_finished_runs_graphs_need_no_garbage_collection():
    gc.disable()
    try:
        with PretendGPU() as gpu:
            trainer = trained(parts=[AMSPart(interval=1)], validation=(X[300:], Y[300:]))
            attack = PGD(ThreatModel(eps=0.05), steps=1).on(trainer.step.model)
            for _ in range(5):
                attack(X[:8].cuda(), Y[:8].cuda())
            assert len(gpu.graphs) == 3  # the step's, the validation's and the attack's
            del trainer, attack
            assert not gpu.graphs
    finally:
        gc.enable()


def test_no_garbage_is_collected_during_a_capture(caplog):
    class Litters(Net):
        def forward(self, x):
            if torch.cuda.is_current_stream_capturing():
                doomed.clear()
                [[] for _ in range(200_000)]  # enough new objects to set the collector off
            return super().forward(x)

    with PretendGPU():
        doomed = [[]]
        gc.collect()
        gc.disable()
        cycle = [torch.cuda.CUDAGraph()]
        cycle.append(cycle)
        doomed[0], alive = cycle, weakref.ref(cycle[0])
        del cycle
        gc.enable()
        assert trained(Litters, epochs=1).step.acceleration.graph and not caplog.messages
        gc.collect()
        assert alive() is None


@pytest.mark.parametrize("offload", [False, True])
def test_teachers_that_take_turns_share_one_capture(offload):
    with PretendGPU() as gpu:
        parts = [AMSPart(interval=1, teachers_per_step=1, offload=offload) for _ in range(2)]
        eager, replayed = (trained(parts=[part], graph=part is parts[1], epochs=4) for part in parts)
        assert same_state(weights(eager), weights(replayed))
        assert replayed.step.graphed.captures == 2  # without a teacher, and with one
        assert all(teacher.linear.weight.is_cpu == offload for teacher in parts[1].ams.bank.teachers.values())
        before = gpu.pageable_copies
        parts[1].ams.bank.seat_next_teachers()
        assert gpu.pageable_copies == before


def test_a_part_that_cannot_be_captured_shows_from_the_start(caplog):
    class Eager(Part):
        def capturable(self):
            return False

    with PretendGPU():
        step = trainer_for([Eager()], Net().cuda(), acceleration=Acceleration(graph=True)).step
    assert not step.acceleration.graph and "Eager cannot be captured" in caplog.text
    assert not trainer_for(acceleration=Acceleration(graph=True)).step.acceleration.graph and "on cpu" in caplog.text


def test_the_short_last_batch_gets_a_graph_too():
    with PretendGPU():
        options = {"batches": Batches(Pool(X[:16], Y[:16]), 10), "epochs": 5}
        eager, replayed = (trained(graph=graph, **options) for graph in (False, True))
        assert same_state(weights(eager), weights(replayed)) and replayed.step.graphed.captures == 2


def test_an_attack_follows_weights_that_their_owner_moves():
    with PretendGPU("P4"):
        net, x, y = Net().cuda().eval(), X[:8].cuda(), Y[:8].cuda()
        pgd = PGD(ThreatModel(eps=0.05), steps=1, start="clean")
        attack = pgd.on(net)
        for _ in range(5):
            attack(x, y)
        net.linear.weight.data = -net.linear.weight.data
        assert torch.equal(attack(x, y), pgd(net, x, y))


def test_a_replayed_model_gives_the_same_logits_and_gradients_in_any_order(monkeypatch):
    monkeypatch.setattr(model, "CALLS_THAT_REPAY_A_CAPTURE", 1)
    with PretendGPU() as gpu:
        net = Net().cuda().eval().requires_grad_(False)
        graphed, starts = GraphedModel(net, torch.device("cuda"), 40), count(0, 40)

        def results(function, batches):
            points = [x.clone().requires_grad_() for x in batches]
            logits = [function(point) for point in points]  # each overwrites the activations of the one before
            first = [
                torch.autograd.grad(z[:, 0].sum(), x, retain_graph=True) for z, x in zip(logits, points, strict=True)
            ]
            second = [torch.autograd.grad(z.square().sum(), x) for z, x in zip(logits, points, strict=True)]
            return logits, first, second, [function(x) for x in batches]

        batches = [X[start : start + size].cuda() for size, start in zip((40, 33, 1, 20, 40), starts, strict=False)]
        torch.testing.assert_close(results(graphed, batches), results(net, batches))
        assert graphed.graphed.captures == 6 and gpu.replays > 30


def test_a_model_whose_samples_affect_each_other_is_not_padded(monkeypatch):
    monkeypatch.setattr(model, "CALLS_THAT_REPAY_A_CAPTURE", 1)
    with PretendGPU():
        net, x = Net().cuda().train(), X[:5].cuda()
        assert torch.equal(GraphedModel(net, x.device, 40)(x), net(x))
