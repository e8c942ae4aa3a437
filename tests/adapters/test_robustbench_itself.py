"""Against the real RobustBench. Only its data loader and its download are substituted."""

import importlib
import importlib.metadata
import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

from ams_adapters.networks import ModelSpec
from ams_adapters.robustbench import evaluate, imagenet_test_set, import_robustbench, load_zoo_model
from ams_adapters.robustbench.protocols import CORRUPTIONS, PREPROCESSINGS
from ams_adapters.robustbench.release import package_folder
from ams_adapters.weights import load_model
from ams_addon import UserError
from ams_addon.attacks import PGD, ThreatModel
from ams_addon.methods import PGDAT
from ams_addon.training import Batches, Pool, Trainer
from support import Net, digits, same_state

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module", autouse=True)
def robustbench():
    if not any(importlib.metadata.distributions(name="robustbench")):
        pytest.skip("needs the robustbench extra")
    return import_robustbench()


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.1), ("L2", 0.5)])
def test_our_figures_agree_with_its_benchmark(robustbench, monkeypatch, norm, eps):
    model, (x, y) = Net(), digits(660)
    optimizer, batches = torch.optim.SGD(model.parameters(), 0.1, 0.9), Batches(Pool(x[60:], y[60:]), 50)
    Trainer(model, PGDAT(PGD(ThreatModel(norm, eps), 3)), optimizer=optimizer, batches=batches, epochs=6).fit()
    monkeypatch.setattr(robustbench.eval, "load_clean_dataset", lambda *_: (x[:60], y[:60]))
    theirs = robustbench.benchmark(model.eval(), 60, threat_model=norm, eps=eps, batch_size=60)
    ours = evaluate(model, (x[:60], y[:60]), norm, eps, ["autoattack"]).accuracy
    assert (ours["clean"], ours["autoattack"]) == pytest.approx(theirs) and 0.1 < theirs[1] < theirs[0]


def architecture(module, name):
    return getattr(importlib.import_module(f"robustbench.model_zoo.architectures.{module}"), name)


def settled(model):
    model.train()(torch.rand(4, 3, 32, 32))
    return model.eval()


CIFAR10 = {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2471, 0.2435, 0.2616)}


@pytest.mark.parametrize(
    ("build", "spec"),
    [
        (lambda: architecture("wide_resnet", "WideResNet")(34, 10, 2, sub_block1=True), ModelSpec("wrn-34-2")),
        (
            lambda: architecture("dm_wide_resnet", "DMWideResNet")(10, 28, 2, torch.nn.SiLU),
            ModelSpec("wrn-28-2-swish", **CIFAR10),
        ),
        (lambda: architecture("resnet", "ResNet18")(), ModelSpec("resnet18")),
        (
            lambda: architecture("resnet", "PreActResNet")(
                architecture("resnet", "PreActBlock"), [2] * 4, 10, True, True
            ),
            ModelSpec("preactresnet18"),
        ),
    ],
)
def test_its_checkpoints_load_strictly_into_our_networks_and_give_its_logits(tmp_path, build, spec):
    theirs, x = settled(build()), torch.rand(3, 3, 32, 32)
    torch.save({"state_dict": torch.nn.DataParallel(theirs).state_dict()}, tmp_path / "zoo.pt")
    torch.testing.assert_close(load_model(tmp_path / "zoo.pt", spec)(x), theirs(x))


def test_a_zoo_name_is_evaluated_from_a_local_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, x = "Addepalli2022Efficient_RN18", torch.rand(6, 3, 32, 32)
    path, ours = tmp_path / "models/cifar10/Linf" / f"{name}.pt", settled(ModelSpec("resnet18").build())
    path.parent.mkdir(parents=True)
    torch.save(ours.state_dict(), path)
    assert evaluate(name, (x, ours(x).argmax(1)), attacks=[]).accuracy == {"clean": 1}
    path.write_text("<html>Quota exceeded</html>")
    with pytest.raises(UserError, match="web page"):
        load_zoo_model(name)
    with pytest.raises(UserError, match=f"Did you mean '{name}'"):
        load_zoo_model("Addepalli2022Eficient_RN18")


def test_two_who_want_a_zoo_model_download_it_once(robustbench, tmp_path, monkeypatch):
    downloads = []

    def slow_download(_, path):
        downloads.append(path)
        time.sleep(1)
        torch.save(ModelSpec("resnet18").build().state_dict(), path)

    monkeypatch.setattr(robustbench.utils, "download_gdrive_new", slow_download)
    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(lambda _: load_zoo_model("Addepalli2022Efficient_RN18", folder=tmp_path), range(2)))
    assert len(downloads) == 1 and same_state(*(model.state_dict() for model in models))


@pytest.mark.parametrize("preprocessing", PREPROCESSINGS)
def test_our_imagenet_images_are_its_loaders(robustbench, tmp_path, preprocessing):
    names = (package_folder() / "helper_files/imagenet_test_image_ids.txt").read_text().split()
    for wnid in json.loads((package_folder() / "helper_files/imagenet_class_to_id_map.json").read_text()):
        (tmp_path / wnid).mkdir()  # its loader numbers the classes by the folders that it finds
    for name in names[:3]:
        Image.fromarray(np.random.randint(256, size=(300, 340, 3), dtype=np.uint8)).save(tmp_path / name, "JPEG")
    theirs = robustbench.loaders.CustomImageFolder(str(tmp_path), robustbench.data.PREPROCESSINGS[preprocessing])
    x, y = imagenet_test_set(tmp_path, 3, preprocessing)
    assert all(torch.equal(x[i] / 255, theirs[i][0]) and y[i] == theirs[i][1] for i in range(3))
    assert set(CORRUPTIONS) == set(robustbench.data.CORRUPTIONS)
