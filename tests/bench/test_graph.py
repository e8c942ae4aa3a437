"""The step as a recording.

A CUDA graph replays kernels on fixed memory and runs no Python. Without a GPU, recording PyTorch's operations and
replaying them has the same two properties, so it finds state that a part keeps in the wrong place, and any read of a
tensor's value. With a GPU, the same comparison runs on a real graph.
"""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ams_adapters.datasets import load_dataset
from ams_addon.modules import tensors_of
from ams_addon.runtime.graph import GraphedFunction
from ams_addon.training import Acceleration
from ams_bench.recipes.assembly import build_trainer
from ams_bench.training.inputs import gather_inputs
from support import quick_config

RECIPES = [
    "pgd-ams",
    "trades-awp-s2o-ema-ams",
    "mart-ls-ams-l2",
    "pgd-te",
    "trades-sat",
    "pgd-der-ewc-lwf",
    "advcl-ams",
]
aten = torch.ops.aten


class Recorder(TorchDispatchMode):
    def __init__(self, state):
        super().__init__()
        self.state = state

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        masked = operation in (aten.index.Tensor, aten.index_put_.default) and any(
            getattr(i, "dtype", 0) == torch.bool for i in args[1]
        )
        assert not masked and operation not in (
            aten._local_scalar_dense.default,
            aten.nonzero.default,
            aten.equal.default,
        )
        output = operation(*args, **(kwargs or {}))
        self.tape.append((operation, args, kwargs or {}, output))
        return output

    def warm_up(self, work):
        return work()

    def host_waits(self):
        return contextlib.nullcontext([])

    def capture(self, work):
        self.tape = tape = []
        saved, random_state = [tensor.clone() for tensor in self.state()], torch.get_rng_state()
        with self:
            output = work()
        for tensor, value in zip(self.state(), saved, strict=True):  # a real capture executes nothing
            tensor.data.copy_(value)
        torch.set_rng_state(random_state)

        @torch.no_grad()
        def replay():
            for operation, args, kwargs, recorded in tape:
                if not operation.is_view:
                    for old, new in zip(tree_leaves(recorded), tree_leaves(operation(*args, **kwargs)), strict=True):
                        if isinstance(old, torch.Tensor) and old is not new:
                            old.data.copy_(new)

        return output, replay


def trainer_for(recipe, data, device, *assignments):
    more = ("epochs=4", "batch_size=16", "train_images=104", "optimizer.lr=0.01", *assignments)
    config = quick_config(f"cifar10-{recipe}", data, *more)
    dataset = load_dataset(None, data)
    labels = torch.arange(104)[:, None] % torch.tensor([2, 5]) if "advcl" in recipe else None
    inputs = replace(gather_inputs(config, dataset).inputs, pseudo_labels=labels)
    return build_trainer(config, inputs, torch.device(device))[0]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_replayed_step_never_reads_a_value_and_trains_as_the_eager_one(recipe, digits_file):
    eager, replayed = (trainer_for(recipe, digits_file, "cpu", "accelerate=true") for _ in range(2))
    step = replayed.step

    def state():
        return tensors_of(step.model) + [part.table for part in step.parts if getattr(part, "table", None) is not None]

    step.graphed = GraphedFunction(step.compute, Recorder(state))
    assert [line["loss"] for line in replayed.fit()] == [line["loss"] for line in eager.fit()]
    assert 1 <= step.graphed.captures <= 4 and not step.graphed.failed


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_cuda_graph_trains_as_the_plain_step(recipe, compiled, digits_file, monkeypatch):
    plain, tuned = trainer_for(recipe, digits_file, "cuda"), Acceleration.for_hardware(torch.device("cuda"), 10**6)
    monkeypatch.setattr(Acceleration, "for_hardware", lambda *_: replace(tuned, compile=compiled))
    replayed = trainer_for(recipe, digits_file, "cuda", "accelerate=true")
    np.testing.assert_allclose(
        [line["loss"] for line in replayed.fit()], [line["loss"] for line in plain.fit()], rtol=0.05
    )
    assert replayed.step.acceleration == replace(tuned, compile=compiled)
    assert replayed.step.graphed.captures and not replayed.step.graphed.failed
