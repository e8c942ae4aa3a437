import json
import subprocess
import sys

import numpy as np
import pytest

from ams_addon import UserError
from ams_addon.training import Trainer
from ams_bench.recipes.pieces import catalogue
from ams_bench.runs.folder import Run
from ams_bench.training.job import train
from support import force_bf16, quick_config, same_state, slow

pytestmark = pytest.mark.filterwarnings("ignore:No teacher")
NETWORKS = ("wrn34", "vgg16", "vit")
COMBINATIONS = sorted(
    {
        "-".join(["cifar10", *(word for word in name.split("-")[1:] if word not in NETWORKS)])
        for name in catalogue()
        if not {"slf", "alf", "aff"} & set(name.split("-"))
    }
    | {"cifar10-mart-awp-s2o-ema-ls-ams-l2"}
)


def final(run):
    return run.weights("final").state


@pytest.fixture(scope="module")
def generated(digits_file):
    arrays = np.load(digits_file)
    np.savez(
        digits_file.with_name("generated.npz"), image=(arrays["x_test"] * 255).astype(np.uint8), label=arrays["y_test"]
    )
    return digits_file.with_name("generated.npz")


@pytest.mark.parametrize("recipe", [slow(name) if f"{name}-ams" in COMBINATIONS else name for name in COMBINATIONS])
def test_each_combination_trains_and_resumes_to_the_same_bits(recipe, digits_file, generated, tmp_path, monkeypatch):
    force_bf16(monkeypatch, COMBINATIONS.index(recipe) % 2 == 0)
    more = ["model=sprinter-4"]  # emulated bf16 is slow
    more += ["epochs=4", "train_images=60", "batch_size=30", "accelerate=true", "forgetting.stages=2"]
    if "advcl" in recipe or "simclr" in recipe:
        more.pop()
    if "generated" in recipe or "sehwag" in recipe:
        more.append(f"generated.path={generated}")
    if "gcr" in recipe:
        more.append("gcr.capacity=8")
    config = quick_config(recipe, digits_file, *more)
    unbroken = train(config, tmp_path / "unbroken")
    assert all(np.isfinite(line["loss"]) for line in unbroken.history)
    assert (unbroken.history[-1]["teachers"] > 0) == any(word in recipe for word in ("ams", "lwf", "best"))

    def crash_in_the_last_epoch(trainer, epoch, *args, train_epoch=Trainer._train_epoch):
        record = train_epoch(trainer, epoch, *args)
        if epoch == 4:
            raise KeyboardInterrupt
        return record

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_train_epoch", crash_in_the_last_epoch)
        train(config, tmp_path / "broken")
    assert same_state(final(train(config, tmp_path / "broken")), final(unbroken))


def test_a_run_holds_what_the_manual_says_and_never_trains_on_its_held_out_images(digits_file, tmp_path):
    run = train(quick_config("cifar10-pgd-ams", digits_file), tmp_path / "a")
    assert {"config.yaml", "metrics.jsonl", "checkpoint.pt", "best.safetensors", "final.safetensors"} < {
        p.name for p in run.folder.iterdir()
    }
    assert [(line["epoch"], line["teachers"], line["train_images"]) for line in run.history] == [
        (1, 0, 180),
        (2, 1, 180),
    ]

    arrays = dict(np.load(digits_file))
    arrays["x_train"][run.record.held_out] = 0.3
    arrays["x_test"][:] = 0.3
    np.savez(tmp_path / "changed.npz", **arrays)
    assert same_state(
        final(train(quick_config("cifar10-pgd-ams", tmp_path / "changed.npz"), tmp_path / "b")), final(run)
    )


def test_a_folder_that_holds_something_else_is_refused_and_left_alone(digits_file, tmp_path):
    config = quick_config("cifar10-pgd", digits_file)
    run = train(config, tmp_path / "run")
    with pytest.raises(UserError, match="epochs was 2, now 3"):
        train(quick_config("cifar10-pgd", digits_file, "epochs=3"), run.folder)
    arrays = dict(np.load(digits_file))
    np.savez(tmp_path / "other.npz", **arrays | {"y_train": arrays["y_train"][::-1]})
    with pytest.raises(UserError, match="other images"):
        train(quick_config("cifar10-pgd", tmp_path / "other.npz"), run.folder)
    for name in ("thesis.tex", "config.yaml", "run.json"):
        (folder := tmp_path / f"has-{name}").mkdir()
        (folder / name).write_text("{}")
        with pytest.raises(UserError, match=name):
            train(config, folder)
        assert [path.read_text() for path in folder.iterdir()] == ["{}"]
    with Run(tmp_path / "busy").locked(), pytest.raises(UserError, match="Another process"):
        train(config, tmp_path / "busy")
    (run.folder / "run.json").write_text(json.dumps({"version": 3}))
    with pytest.raises(UserError, match="Upgrade"):
        train(config, run.folder)


@pytest.mark.parametrize(
    ("recipe", "assignment"),
    [("cifar10-trades-awp-te-er-ams", "forgetting.stages=2"), slow("cifar10-advcl-ams", "seed=5")],
)
def test_torchrun(recipe, assignment, digits_file, tmp_path):
    config = quick_config(recipe, digits_file, "epochs=3", assignment)
    (tmp_path / "recipe.yaml").write_text(json.dumps(config.settings()))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "ams_bench"]
    output = subprocess.check_output(
        [*launcher, "train", tmp_path / "recipe.yaml", "--out", tmp_path / "two"], text=True
    )
    run = Run.open(tmp_path / "two")
    assert run.finished and run.record.processes == 2 and output.count("epoch 3/3") == 1
    assert [line["train_images"] for line in run.history] == [180] * 3
