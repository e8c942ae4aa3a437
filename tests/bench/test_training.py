import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ams_adapters.weights import load_model, read_weights
from ams_addon.training import Trainer
from ams_bench.data import load_dataset
from ams_bench.recipes import catalogue
from ams_bench.runs import Run
from ams_bench.training import train
from support import quick_config, same_state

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
    return read_weights(run.weights("final"))[0]


@pytest.fixture(scope="module")
def generated(digits_file):
    arrays = np.load(digits_file)
    np.savez(
        digits_file.with_name("generated.npz"), image=(arrays["x_test"] * 255).astype(np.uint8), label=arrays["y_test"]
    )
    return digits_file.with_name("generated.npz")


@pytest.mark.parametrize("recipe", COMBINATIONS)
def test_each_combination_trains_and_resumes_to_the_same_bits(recipe, digits_file, generated, tmp_path, monkeypatch):
    more = ["epochs=4", "train_images=60", "batch_size=30", "accelerate=true", "forgetting.stages=2"]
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


@pytest.mark.parametrize("recipe", ["cifar10-trades-awp-ema-ams", "cifar10-advcl-ams"])
def test_kills_at_any_moment_change_nothing(recipe, digits_file, tmp_path):
    config = quick_config(recipe, digits_file, "epochs=12", "accelerate=true")
    unbroken, folder = train(config, tmp_path / "unbroken"), tmp_path / "killed"
    command = [sys.executable, "-m", "ams_bench", "train", unbroken.folder / "config.yaml", "--out", folder]
    moments = [
        (signal.SIGKILL, lambda: any(folder.glob("frozen/*.partial"))),
        (signal.SIGKILL, lambda: len(Run(folder).history) > 3 and (folder / "checkpoint.pt.partial").exists()),
        (signal.SIGTERM, lambda: len(Run(folder).history) > 7),
    ]
    for number, due in moments:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        while process.poll() is None and not due():
            time.sleep(0.0002)
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[1]
    resumed = train(config, folder)
    for name in ("best", "final"):
        assert resumed.weights(name).read_bytes() == unbroken.weights(name).read_bytes()
    assert [line["loss"] for line in resumed.history] == [line["loss"] for line in unbroken.history]
    assert [event.step for event in EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("loss")] == list(
        range(1, 13)
    )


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
    arrays["x_train"][run.record["held_out"]] = 0.3
    arrays["x_test"][:] = 0.3
    np.savez(tmp_path / "changed.npz", **arrays)
    assert same_state(
        final(train(quick_config("cifar10-pgd-ams", tmp_path / "changed.npz"), tmp_path / "b")), final(run)
    )


def test_a_folder_that_holds_something_else_is_refused_and_left_alone(digits_file, tmp_path):
    config = quick_config("cifar10-pgd", digits_file)
    run = train(config, tmp_path / "run")
    with pytest.raises(ValueError, match="epochs was 2, now 3"):
        train(quick_config("cifar10-pgd", digits_file, "epochs=3"), run.folder)
    arrays = dict(np.load(digits_file))
    np.savez(tmp_path / "other.npz", **arrays | {"y_train": arrays["y_train"][::-1]})
    with pytest.raises(ValueError, match="other images"):
        train(quick_config("cifar10-pgd", tmp_path / "other.npz"), run.folder)
    for name in ("thesis.tex", "config.yaml", "run.json"):
        (folder := tmp_path / f"has-{name}").mkdir()
        (folder / name).write_text("{}")
        with pytest.raises(ValueError, match=name):
            train(config, folder)
        assert [path.read_text() for path in folder.iterdir()] == ["{}"]
    with Run(tmp_path / "busy").locked(), pytest.raises(OSError, match="Another process"):
        train(config, tmp_path / "busy")
    (run.folder / "run.json").write_text(json.dumps(run.record | {"version": 2}))
    with pytest.raises(ValueError, match="Upgrade"):
        train(config, run.folder)


@pytest.mark.parametrize(
    ("recipe", "assignment"), [("cifar10-trades-awp-te-er-ams", "forgetting.stages=2"), ("cifar10-advcl-ams", "seed=5")]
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
    assert run.finished and run.record["processes"] == 2 and output.count("epoch 3/3") == 1
    assert [line["train_images"] for line in run.history] == [180] * 3


@pytest.fixture(scope="module")
def pretrained(digits_file, tmp_path_factory):
    return train(quick_config("images-advcl", digits_file), tmp_path_factory.mktemp("runs") / "pretrained")


def test_pretraining_records_its_deviation_and_cannot_be_mistaken_for_a_classifier(pretrained):
    labels = torch.load(pretrained.folder / "pseudo_labels.pt")
    assert "SimCLR" in pretrained.record["deviations"][0]
    assert labels.shape == (180, 5) and (labels.amax(0) + 1).tolist() == [2, 10, 18, 18, 18]
    with pytest.raises(ValueError, match="Fine-tune it first"):
        load_model(pretrained.weights("final"))


@pytest.mark.parametrize("mode", ["slf", "alf", "alf-ams", "aff", "aff-ams"])
def test_fine_tuning_on_half_the_labels_and_linear_modes_leave_the_encoder_alone(
    mode, pretrained, digits_file, tmp_path
):
    config = quick_config(f"cifar10-advcl-{mode}", digits_file, f"init={pretrained.folder}", "label_fraction=0.5")
    run, before = train(config, tmp_path), final(pretrained)
    changed = {name for name, tensor in final(run).items() if not torch.equal(tensor, before[name])}
    assert changed == (before.keys() if "aff" in mode else {"linear.weight", "linear.bias"})
    assert run.record["held_out"] == pretrained.record["held_out"] and run.history[0]["train_images"] == 90


def test_transfer_to_other_classes_and_another_size(pretrained, digits_file, tmp_path):
    arrays = np.load(digits_file)
    np.savez(tmp_path / "other.npz", x_train=arrays["x_train"].repeat(2, 2).repeat(2, 3), y_train=arrays["y_train"] % 3)
    settings = ("cifar10-advcl-slf", tmp_path / "other.npz", f"init={pretrained.folder}")
    with pytest.raises(ValueError, match="image_size=8"):
        train(quick_config(*settings), tmp_path / "run")
    assert final(train(quick_config(*settings, "image_size=8"), tmp_path / "run"))["linear.bias"].shape == (3,)
    with pytest.raises(ValueError, match="init=RUN"):
        train(quick_config(*settings[:2]), tmp_path / "none")


@pytest.mark.parametrize("given", ["labels", "features"])
def test_pseudo_labels_from_a_file_for_images_without_labels(given, digits_file, tmp_path):
    x, y = np.load(digits_file)["x_train"], np.load(digits_file)["y_train"]
    np.savez(tmp_path / "unlabelled.npz", x_train=x)
    np.save(tmp_path / "given.npy", y if given == "labels" else np.eye(10)[y])
    source = (f"pseudo_labels.source={tmp_path / 'given.npy'}", "pseudo_labels.counts=[10]")
    run = train(quick_config("images-advcl", tmp_path / "unlabelled.npz", *source), tmp_path / "run")
    labels, truth = torch.load(run.folder / "pseudo_labels.pt")[:, 0], np.delete(y, run.record["held_out"])
    assert len(set(zip(labels.tolist(), truth, strict=True))) == 10 and not run.record["deviations"]
    assert load_dataset(None, tmp_path / "unlabelled.npz").classes == []


@pytest.mark.full
def test_pseudo_labels_from_a_pretrained_timm_encoder(digits_file, tmp_path):
    source = ("pseudo_labels.source=timm/resnet18.a1_in1k", "pseudo_labels.counts=[10]")
    run = train(quick_config("images-advcl", digits_file, *source), tmp_path)
    labels = torch.load(run.folder / "pseudo_labels.pt")[:, 0].numpy()
    truth = np.delete(np.load(digits_file)["y_train"], run.record["held_out"])
    assert sum(np.bincount(truth[labels == cluster]).max() for cluster in range(10)) > 0.35 * len(truth)
