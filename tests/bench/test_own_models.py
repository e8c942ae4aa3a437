"""The user's own module, and Hugging Face's, through every command."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image

from ams_adapters import user_code
from ams_adapters.weights import load_model
from ams_addon import UserError
from ams_bench.runs.folder import Run
from files import write_tree
from support import slow
from terminal import SMALL, digit_arrays, read_csv

ARRAYS = digit_arrays()
X = torch.tensor(ARRAYS["x_test"]) / 255
MINE = """
from pathlib import Path
from torch import nn

Path("ran").touch()

def build(num_classes):
    layers = [nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(3), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(72, num_classes))
"""
TRAIN = f"train images-pgd-ams --data DATA {SMALL} --set model=mine.py:build"


@pytest.fixture(autouse=True)
def mine(ams):
    Path("mine.py").write_text(MINE)


def on_another_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("AMS_CACHE", str(tmp_path / "other cache"))
    monkeypatch.setattr(user_code, "_trusted_in_this_process", set())
    for name in [name for name in sys.modules if name.startswith("ams_user_code")]:
        monkeypatch.delitem(sys.modules, name)
    Path("ran").unlink()


def test_its_weights_fit_the_users_own_module_and_outlast_edits_of_its_file(ams):
    ams(f"{TRAIN} --out a")
    scope = {}
    exec(MINE, scope)
    own = scope["build"](10).eval()
    own.load_state_dict(safetensors.torch.load_file("a/best.safetensors"))
    Path("mine.py").write_text(MINE.replace("ReLU", "Tanh"))
    assert torch.equal(load_model("a")(X), own(X))
    assert "other code for the model" in ams(f"{TRAIN} --out a", fails=True)


def test_a_module_in_a_package_sweeps_imports_and_is_fine_tuned_for_other_classes(ams):
    Path("their_package").mkdir()
    Path("their_package/nets.py").write_text(MINE)
    grid = "--grid model=their_package.nets:build,mine.py:build"
    ams(f"sweep images-pgd --data DATA {SMALL} {grid} --attacks pgd2 --out s")
    ams("report s --out t.csv")
    assert [row["worst case"] for row in read_csv("t.csv")][:2] == [row["worst case"] for row in read_csv("t.csv")][2:]
    run = next(Path("s").glob("model=mine*"))
    torch.save({"net": load_model(run).state_dict()}, "w.pt")
    ams("import w.pt --model mine.py:build --normalise none --data DATA --out theirs")
    assert torch.equal(load_model("theirs")(X), load_model(run)(X))
    np.savez("three.npz", x_train=ARRAYS["x_train"], y_train=ARRAYS["y_train"] % 3)
    ams("train images-pgd --data three.npz --set init=theirs --set epochs=1 --out tuned")
    assert load_model("tuned")(X).shape == (100, 3)


def test_someone_elses_run_executes_nothing_until_it_is_trusted(ams, monkeypatch, tmp_path):
    ams(f"{TRAIN} --out a")
    ams("eval a --attacks pgd1")
    Image.new("L", (8, 8)).save("x.png")
    on_another_machine(monkeypatch, tmp_path)
    for line in (
        "eval a",
        "eval a/best.safetensors --data DATA",
        "predict a x.png",
        "export a --format pt2",
        "export a --check",
    ):
        assert "ams trust" in ams(line, fails=True)
    assert "ams trust" in ams("train images-pgd --data DATA --set init=a --out b", fails=True)
    for line in ("train a/config.yaml --out b", "recipes a/config.yaml"):
        assert "name it yourself" in ams(line, fails=True)
    with pytest.raises(UserError, match="trust_code=True"):
        load_model("a")
    assert "worst case" in ams("report a") and "def build" in ams("trust a --show") and not Path("ran").exists()
    ams("trust a")
    ams("predict a x.png")
    assert Path("ran").exists()


def test_a_header_that_names_code_without_its_text_is_not_trusted_either(ams, monkeypatch, tmp_path):
    ams(f"{TRAIN} --out a")
    with safetensors.safe_open("a/best.safetensors", "pt") as file:
        header = json.loads(file.metadata()["ams-addon"])
    header["spec"]["code"] = None
    safetensors.torch.save_file(
        safetensors.torch.load_file("a/best.safetensors"), "w.safetensors", {"ams-addon": json.dumps(header)}
    )
    on_another_machine(monkeypatch, tmp_path)
    assert "ams trust" in ams("eval w.safetensors --data DATA", fails=True) and not Path("ran").exists()


@pytest.mark.parametrize(
    ("model", "text", "message"),
    [
        ("nowhere.py:build", "", "no file"),
        ("mine.py", "", "mine.py:build"),
        ("mine.py:biuld", MINE, "Did you mean 'build'"),
        ("mine.py:build", "import os\nimport absent_library", "on line 2. ModuleNotFoundError"),
        ("mine.py:build", "build = lambda classes: 3", "must return a torch.nn.Module"),
        ("mine.py:build", MINE.replace("Conv2d(1", "Conv2d(3"), "cannot take inputs"),
        ("hf/./nowhere", "", "transformers can get"),
    ],
    ids=range(7),
)
def test_faults_in_naming_a_model(ams, model, text, message):
    Path("mine.py").write_text(text)
    assert message in ams(f"{TRAIN} --set model={model} --out a", fails=True)


@pytest.fixture
def tiny_vit():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=16, patch_size=4, num_labels=10, **sizes)
    )
    model.save_pretrained("tiny")
    transformers.ViTImageProcessor(image_mean=[0.4] * 3, image_std=[0.3] * 3).save_pretrained("tiny")
    return model.eval()


def test_a_pretrained_hugging_face_model_gets_the_input_that_it_expects(ams, tiny_vit):
    ams(f"{TRAIN} --set model=hf/tiny --set pretrained=true --set optimizer.lr=0 --out a")
    enlarged = torch.nn.functional.interpolate((X - 0.4) / 0.3, size=16, mode="bilinear").expand(-1, 3, -1, -1)
    torch.testing.assert_close(load_model("a")(X), tiny_vit(enlarged).logits)
    assert Run.open(Path("a")).config.optimizer.name == "adamw"
    ams("import tiny/model.safetensors --model hf/tiny --mean 0.4 --std 0.3 --data DATA --out b")
    torch.testing.assert_close(load_model("b")(X), tiny_vit(enlarged).logits)


@pytest.mark.full
def test_a_pretrained_model_from_the_hub(ams):
    ams(f"{TRAIN} --set model=hf/microsoft/resnet-50 --set pretrained=true --set image_size=32 --set epochs=2 --out a")
    assert Run.open(Path("a")).record.network.mean == pytest.approx((0.449,), abs=1e-3)


@pytest.mark.parametrize("model", ["small", "mine.py:build", slow("timm/test_resnet"), slow("hf/tiny")])
def test_exported_files_give_the_same_logits_at_any_batch_size(ams, model, tiny_vit):
    np.savez("d.npz", **ARRAYS, classes=list("abcdefghij"))
    model = model.replace("tiny", str(Path("tiny").absolute()))
    ams(f"train images-pgd --data d.npz {SMALL} --set model={model} --set epochs=1 --out a")
    expected = load_model("a")(X).detach()
    ams("export a --format onnx --out m.onnx")
    session = onnxruntime.InferenceSession("m.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list("abcdefghij")
    for count in (1, 7, 100):
        np.testing.assert_allclose(session.run(None, {"input": X[:count].numpy()})[0], expected[:count], atol=1e-4)
    ams("export a --out m.pt2")
    torch.save(X, "x.pt")
    code = "import torch; m = torch.export.load('m.pt2').module(); x = torch.load('x.pt')"
    code += "; torch.save([m(x[:1]), m(x)], 'z.pt')"
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True)
    torch.testing.assert_close(torch.load("z.pt"), [expected[:1], expected], atol=1e-4, rtol=0)
    assert "gives the model's logits. But RobustBench has no" in ams("export a --check")


def test_export_replaces_only_its_own_file(ams):
    ams(f"{TRAIN} --out a")
    for _ in range(2):
        ams("export a --out m.pt2")
    Path("theirs.onnx").write_text("mine")
    assert "did not write it" in ams("export a --out theirs.onnx", fails=True)


def test_predict_prepares_files_as_training_did(ams, tmp_path):
    names = list("abcdefghij")
    np.savez("d.npz", **ARRAYS, classes=names)
    ams(f"train images-pgd --data d.npz {SMALL} --out a")
    pixels, _ = write_tree(tmp_path / "more", ARRAYS["x_test"][:, 0], ARRAYS["y_test"], names)
    wide = np.pad(pixels[0], ((0, 0), (3, 3)), constant_values=255)
    Image.fromarray(wide).convert("RGBA").save("photo.png")
    np.save("rows.npy", pixels[:2])
    Path("more/broken.jpg").write_text("<html>")
    assert "broken.jpg is not a readable image" in ams("predict a rows.npy photo.png more --out t.csv", fails=True)
    probabilities = load_model("a")(torch.tensor(pixels[[0, 1, 0, *range(100)], None]) / 255).softmax(1)
    rows = read_csv("t.csv")
    assert [row["class"] for row in rows] == [names[label] for label in probabilities.argmax(1)]
    assert [float(row["probability"]) for row in rows] == pytest.approx(
        (100 * probabilities.amax(1)).tolist(), abs=0.01
    )
