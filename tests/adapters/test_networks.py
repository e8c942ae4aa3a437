import os

import pytest
import torch

from ams_adapters.networks import ModelSpec
from ams_adapters.weights import load_model, save_weights

COUNTS = {
    "preactresnet18": 11_172_170,
    "resnet18": 11_173_962,
    "wrn-28-10": 36_479_194,
    "wrn-34-10": 46_160_474,
    "wrn-28-10-swish": 36_479_194,
    "vgg16": 14_728_266,
    "vit": 5_362_762,
}
SMALL, X = ModelSpec("small"), torch.rand(2, 3, 32, 32)


@pytest.mark.parametrize("name", COUNTS)
def test_parameter_counts_and_other_image_sizes(name):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in ModelSpec(name).build().parameters()) == COUNTS[name]
        for size, channels in ((64, 3), (28, 1)):
            assert ModelSpec(name, 200, size, channels).build()(torch.rand(2, channels, size, size)).shape == (2, 200)


def test_our_weight_files_describe_their_network_and_its_normalisation(tmp_path):
    spec = ModelSpec("small", 7, mean=(0.1, 0.2, 0.3), std=(0.5, 0.4, 0.3))
    model = spec.build().eval()
    save_weights(tmp_path / "w.safetensors", model.state_dict(), spec)
    assert torch.equal(load_model(tmp_path / "w.safetensors")(X), model(X))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"epoch": 3, "state_dict": state, "optimizer": {"state": {}, "param_groups": []}},
        lambda state: {f"module._orig_mod.{name}": tensor for name, tensor in state.items()},
        lambda state: {"net": {f"module.0.{name}": tensor for name, tensor in state.items()}},
        lambda state: {"state_dict": {f"model.{name}": tensor for name, tensor in state.items()}},
    ],
)
def test_other_peoples_files_load(tmp_path, wrap):
    model = SMALL.build().eval()
    torch.save(wrap(model.state_dict()), tmp_path / "w.pt")
    assert torch.equal(load_model(tmp_path / "w.pt", SMALL)(X), model(X))


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def cut_off(path):
    torch.save(SMALL.build().state_dict(), path)
    path.write_bytes(path.read_bytes()[:5000])


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("w.pt", lambda path: path.write_text("<!DOCTYPE html><title>Quota exceeded</title>"), "web page"),
        ("w.safetensors", lambda path: path.write_text("<!DOCTYPE html><title>Quota exceeded</title>"), "web page"),
        ("w.pt", cut_off, "cut off"),
        ("w.pt", lambda path: path.write_bytes(b""), "cut off"),
        ("w.pt", lambda path: torch.save({"w": RunsCode(path.with_name("ran"))}, path), "pickled objects"),
        ("w.pt", lambda path: torch.save(dict(list(SMALL.build().state_dict().items())[1:]), path), "Missing key"),
        (
            "w.pt",
            lambda path: torch.save(dict.fromkeys(["model", "ema"], SMALL.build().state_dict()), path),
            "model, ema",
        ),
    ],
)
def test_bad_files_are_named(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        load_model(tmp_path / name, SMALL)
    assert not (tmp_path / "ran").exists()
