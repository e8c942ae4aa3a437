"""Every method trains on a pretend GPU: devices never mix, replays equal the eager step, and the host rarely waits."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from ams_addon.training import Acceleration
from ams_bench.recipes.assembly import build_trainer
from ams_bench.runs.sources import DataSource
from ams_bench.training.inputs import gather_inputs
from ams_bench.training.job import train
from pretend import PretendGPU
from support import quick_config, same_state
from terminal import digit_arrays, interrupted_after

RECIPES = """pgd-ams trades-awp-s2o-ema-ams mart-ls-ams-l2 pgd-te trades-sat pgd-der-ewc-lwf pgd-er pgd-gcr pgd-dgc
    liet sprint trades2 generated standard advcl-ams simclr advcl-slf advcl-alf-ams advcl-aff-ams""".split()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    arrays = digit_arrays(56, 10)
    np.savez(folder / "real.npz", **arrays)
    np.savez(folder / "generated.npz", image=arrays["x_train"] // 2, label=arrays["y_train"])
    (folder / "net.py").write_text("from support import Net\n\ndef build(num_classes):\n    return Net(num_classes)\n")
    return folder


def config_for(recipe, data, *more):
    settings = ["batch_size=8", "accelerate=true", "recover=false"]
    needs_features = "advcl" in recipe or "simclr" in recipe
    settings.append("model=small" if needs_features else f"model={data}/net.py:build")
    if "generated" in recipe:
        settings.append(f"generated.path={data}/generated.npz")
    return quick_config(f"cifar10-{recipe}", data / "real.npz", *settings, *more)


def trained(config, gpu):
    """The trainer, and the host's waits in each step."""
    inputs = replace(gather_inputs(config, DataSource.of(config).load()).inputs, validation=None)
    if config.objective.traits.needs_pseudo_labels:
        inputs.pseudo_labels = torch.arange(2 * len(inputs.train)).view(-1, 2) % 3
    trainer, _ = build_trainer(config, inputs, torch.device(gpu.kind, 0))
    counts = []
    trainer.fit(lambda: counts.append(gpu.waits.copy()))
    return trainer, [after - before for before, after in pairwise(counts)]


@pytest.mark.parametrize("recipe", RECIPES)
def test_replays_equal_eager_steps_and_keep_to_their_budget(recipe, data, caplog):
    with PretendGPU() as gpu:
        (eager, _), (replayed, waits) = (trained(config_for(recipe, data, f"graph={on}"), gpu) for on in (False, True))
        assert same_state(eager.step.model.state_dict(), replayed.step.model.state_dict())
    assert replayed.step.acceleration == Acceleration(bf16=True, channels_last=True, graph=True), caplog.text
    budget = 1 if "gcr" in recipe else 0  # it keeps only the examples that the model got right
    assert gpu.replays and waits[-1].total() <= budget, waits[-1]


@pytest.mark.parametrize("card", ["T4", "mps"])
@pytest.mark.parametrize("recipe", ["trades-awp-s2o-ema-ams", "pgd-gcr-ewc", "sprint"])
def test_other_devices_train_as_the_cpu_does(recipe, card, data, tmp_path):
    config = config_for(recipe, data, "forgetting.stages=2", "attack.start=clean", "augment=none")
    with PretendGPU(card):
        run = train(config, tmp_path / "gpu")
    assert run.record.acceleration.fp16 == (card == "T4")
    on_the_cpu = train(config, tmp_path / "cpu")
    assert run.history[-1]["loss"] == pytest.approx(on_the_cpu.history[-1]["loss"], rel=0.1)


def test_a_resumed_run_is_the_unbroken_one(data, tmp_path):
    config = config_for("trades-awp-ema-ams", data, "graph=true", "epochs=3")
    with PretendGPU("T4"):
        unbroken = train(config, tmp_path / "unbroken")
        with interrupted_after(2), pytest.raises(KeyboardInterrupt):
            train(config, tmp_path / "resumed")
        resumed = train(config, tmp_path / "resumed")
    assert resumed.weights_path("final").read_bytes() == unbroken.weights_path("final").read_bytes()


def test_a_run_moves_from_device_to_device(data, tmp_path, capsys):
    config = config_for("pgd-ema-ams", data, "epochs=5")
    for epochs, card, banner in [(1, "H100", "(bf16"), (2, "T4", "(fp16"), (3, "mps", "(plain"), (4, "P4", "(plain")]:
        with PretendGPU(card), interrupted_after(epochs), pytest.raises(KeyboardInterrupt):
            train(config, tmp_path / "run")
        assert banner in "".join(capsys.readouterr())
    run = train(config, tmp_path / "run")
    assert [line["teachers"] for line in run.history] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("card", "half"), [("P4", None), ("T4", torch.float16), ("H100", torch.float16)])
def test_a_run_in_fp16_keeps_it_only_where_the_card_has_it(card, half):
    with PretendGPU(card):
        device = torch.device("cuda", 0)
        assert Acceleration.for_hardware(device).continuing(Acceleration(fp16=True), device).half == half


def test_kernels_are_tuned_from_the_very_first_pass(data):
    seen = []
    with (
        PretendGPU() as gpu,
        torch.nn.modules.module.register_module_forward_hook(
            lambda module, inputs, _: seen.append(torch.backends.cudnn.benchmark) if inputs[0].is_cuda else None
        ),
    ):
        trained(config_for("pgd", data, "epochs=1"), gpu)
    assert seen and all(seen) and not torch.backends.cudnn.benchmark
