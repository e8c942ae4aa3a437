"""Weights files: ours, and other people's."""

import argparse
import os

import numpy as np
import pytest
import torch

from ams_adapters.networks import ModelSpec
from ams_adapters.timm import create_model
from ams_adapters.weights import load_model, save_weights
from ams_addon import UserError

SMALL, X = ModelSpec("small"), torch.rand(2, 3, 32, 32)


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
        ("w.pt", lambda path: torch.save({"w": RunsCode(path.with_name("ran"))}, path), "no state dict"),
        ("w.pt", lambda path: torch.save(dict(list(SMALL.build().state_dict().items())[1:]), path), "Missing key"),
        (
            "w.pt",
            lambda path: torch.save({key: SMALL.build().state_dict() for key in ("model", "ema")}, path),
            "model, ema",
        ),
    ],
)
def test_bad_files_are_named(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load_model(tmp_path / name, SMALL)
    assert not (tmp_path / "ran").exists()


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize("old_format", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda state, run: {"state_dict": state, "args": argparse.Namespace(lr=1), "metric": np.float64(3), "x": run},
        lambda state, _: {"state_dict": prefixed("net.", state), "pytorch-lightning_version": "2"},
        lambda state, _: {"model": prefixed("module.model.", state) | prefixed("module.attacker.model.", state)},
    ],
    ids=["timm", "lightning", "madrylab"],
)
def test_checkpoints_with_objects_and_prefixes_open_without_running_code(tmp_path, wrap, old_format):
    model = SMALL.build().eval()
    content = wrap(model.state_dict(), RunsCode(tmp_path / "ran"))
    torch.save(content, tmp_path / "w.pth.tar", _use_new_zipfile_serialization=not old_format)
    assert torch.equal(load_model(tmp_path / "w.pth.tar", SMALL)(X), model(X)) and not (tmp_path / "ran").exists()


def test_a_key_picks_among_several_sets(tmp_path):
    live, averaged = SMALL.build().eval(), SMALL.build().eval()
    torch.save({"state_dict": live.state_dict(), "state_dict_ema": averaged.state_dict()}, tmp_path / "w.pt")
    assert torch.equal(load_model(tmp_path / "w.pt", SMALL, key="state_dict_ema")(X), averaged(X))
    assert torch.equal(load_model(tmp_path / "w.pt", SMALL, key="state_dict")(X), live(X))


@pytest.mark.parametrize("name", ["regnetx_002", "resnet10t", "test_vit"])
def test_the_state_of_our_small_image_variant_goes_back_into_it(tmp_path, name):
    model = create_model(name).eval()
    torch.save(model.state_dict(), tmp_path / "w.pt")
    assert torch.equal(load_model(tmp_path / "w.pt", ModelSpec(f"timm/{name}"))(X), model(X))
