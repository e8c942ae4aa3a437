"""AdvCL from the command: pseudo-labels, pre-training and fine-tuning."""

import numpy as np
import pytest
import torch

from ams_adapters.datasets import load_dataset
from ams_adapters.weights import load_model
from ams_addon import UserError
from ams_bench.training.job import train
from support import quick_config


def final(run):
    return run.weights("final").state


@pytest.fixture(scope="module")
def pretrained(digits_file, tmp_path_factory):
    return train(quick_config("images-advcl", digits_file), tmp_path_factory.mktemp("runs") / "pretrained")


def test_pretraining_records_its_deviation_and_cannot_be_mistaken_for_a_classifier(pretrained):
    labels = torch.load(pretrained.folder / "pseudo_labels.pt")
    assert "SimCLR" in pretrained.record.deviations[0]
    assert labels.shape == (180, 5) and (labels.amax(0) + 1).tolist() == [2, 10, 18, 18, 18]
    with pytest.raises(UserError, match="Fine-tune it first"):
        load_model(pretrained.weights_path("final"))


@pytest.mark.parametrize("mode", ["slf", "alf", "alf-ams", "aff", "aff-ams"])
def test_fine_tuning_on_half_the_labels_and_linear_modes_leave_the_encoder_alone(
    mode, pretrained, digits_file, tmp_path
):
    config = quick_config(f"cifar10-advcl-{mode}", digits_file, f"init={pretrained.folder}", "label_fraction=0.5")
    run, before = train(config, tmp_path), final(pretrained)
    changed = {name for name, tensor in final(run).items() if not torch.equal(tensor, before[name])}
    assert changed == (before.keys() if "aff" in mode else {"linear.weight", "linear.bias"})
    assert run.record.held_out == pretrained.record.held_out and run.history[0]["train_images"] == 90


def test_transfer_to_other_classes_and_another_size(pretrained, digits_file, tmp_path):
    arrays = np.load(digits_file)
    np.savez(tmp_path / "other.npz", x_train=arrays["x_train"].repeat(2, 2).repeat(2, 3), y_train=arrays["y_train"] % 3)
    settings = ("cifar10-advcl-slf", tmp_path / "other.npz", f"init={pretrained.folder}")
    with pytest.raises(UserError, match="image_size=8"):
        train(quick_config(*settings), tmp_path / "run")
    assert final(train(quick_config(*settings, "image_size=8"), tmp_path / "run"))["linear.bias"].shape == (3,)
    with pytest.raises(UserError, match="init=RUN"):
        train(quick_config(*settings[:2]), tmp_path / "none")


@pytest.mark.parametrize("given", ["labels", "features"])
def test_pseudo_labels_from_a_file_for_images_without_labels(given, digits_file, tmp_path):
    x, y = np.load(digits_file)["x_train"], np.load(digits_file)["y_train"]
    np.savez(tmp_path / "unlabelled.npz", x_train=x)
    np.save(tmp_path / "given.npy", y if given == "labels" else np.eye(10)[y])
    source = (f"pseudo_labels.source={tmp_path / 'given.npy'}", "pseudo_labels.counts=[10]")
    run = train(quick_config("images-advcl", tmp_path / "unlabelled.npz", *source), tmp_path / "run")
    labels, truth = torch.load(run.folder / "pseudo_labels.pt")[:, 0], np.delete(y, run.record.held_out)
    assert len(set(zip(labels.tolist(), truth, strict=True))) == 10 and not run.record.deviations
    assert load_dataset(None, tmp_path / "unlabelled.npz").classes == []


@pytest.mark.full
def test_pseudo_labels_from_a_pretrained_timm_encoder(digits_file, tmp_path):
    source = ("pseudo_labels.source=timm/resnet18.a1_in1k", "pseudo_labels.counts=[10]")
    run = train(quick_config("images-advcl", digits_file, *source), tmp_path)
    labels = torch.load(run.folder / "pseudo_labels.pt")[:, 0].numpy()
    truth = np.delete(np.load(digits_file)["y_train"], run.record.held_out)
    assert sum(np.bincount(truth[labels == cluster]).max() for cluster in range(10)) > 0.35 * len(truth)
