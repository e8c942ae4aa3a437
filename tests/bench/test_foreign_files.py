"""Other people's checkpoints in `ams eval` and `ams import`."""

import copy
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from torch.nn import functional as F
from torchvision import datasets, transforms

from ams_adapters.networks import ModelSpec
from ams_adapters.weights import load_model
from ams_addon.methods import AveragingPart
from files import write_tree
from support import nudge, same_state
from terminal import SMALL, digit_arrays, read_csv
from trainers import trainer_for

ARRAYS = digit_arrays(400, 200)
X, X_TEST = (torch.tensor(ARRAYS[key]) / 255 for key in ("x_train", "x_test"))
Y, Y_TEST = (torch.tensor(ARRAYS[key]) for key in ("y_train", "y_test"))


def fitted(model, x, y):
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for rows in torch.randint(len(x), (100, 32)):
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    return model.eval()


def percent(model, x, y):
    return f"{100 * (model(x).argmax(1) == y).double().mean():.2f}"


def clean(ams, line):
    ams(f"eval {line} --attacks '' --out t.csv")
    return read_csv("t.csv")[0]["clean"]


@pytest.mark.parametrize("name", ["regnetx_002", "test_resnet"])
def test_stock_timm_weights_go_into_the_stock_network(ams, name):
    arrays = {
        key: value.repeat(3, 1).repeat(4, 2).repeat(4, 3) if value.ndim > 1 else value for key, value in ARRAYS.items()
    }
    np.savez("d.npz", **arrays)
    theirs = fitted(timm.create_model(name, num_classes=10), torch.tensor(arrays["x_train"]) / 255, Y)
    torch.save(theirs.state_dict(), "w.pt")
    expected = percent(theirs, torch.tensor(arrays["x_test"]) / 255, Y_TEST)
    assert clean(ams, f"w.pt --data d.npz --model timm/{name} --normalise none") == expected and float(expected) > 25


def test_the_order_of_image_folders_classes_is_noticed_and_can_be_given(ams, tmp_path):
    for split in ("train", "test"):
        labels = ARRAYS[f"y_{split}"]
        write_tree(
            tmp_path / "tree" / split, ARRAYS[f"x_{split}"][:, 0], labels, [str(5 + label) for label in range(10)]
        )
    train, test = (
        torch.utils.data.default_collate(list(datasets.ImageFolder(f"tree/{split}", transforms.ToTensor())))
        for split in ("train", "test")
    )
    theirs = fitted(ModelSpec("small", image_size=8).build(), *train)
    torch.save(theirs.state_dict(), "w.pt")
    line = "w.pt --data tree --model small --normalise none"
    assert ams(f"eval {line}", fails=True).endswith("--classes alphabetical")
    assert clean(ams, f"{line} --classes alphabetical") == percent(theirs, *test)


@pytest.fixture
def theirs(ams):
    """A model whose inputs are normalised outside it, and whose classes run backwards, in a file with a second set."""
    np.savez("d.npz", **ARRAYS)
    model = fitted(ModelSpec("small", image_size=8, channels=1).build(), (X - 0.3) / 0.4, 9 - Y)
    other = copy.deepcopy(model)
    nudge(other, 1)
    torch.save({"model": other.state_dict(), "ema": model.state_dict(), "epoch": 3}, "w.pt")
    return percent(model, (X_TEST - 0.3) / 0.4, 9 - Y_TEST)


def test_import_leads_the_user_to_a_run_that_every_command_takes(ams, theirs):
    assert "ams import" in ams(f"train images-pgd --data d.npz {SMALL} --set init=w.pt --out a", fails=True)
    line = "import w.pt --data d.npz --eps 0.05 --out theirs"
    assert "--model" in ams(line, fails=True)
    line += " --model small --mean 0.3 --std 0.4"
    assert "(model, ema). Choose one with --key" in ams(line, fails=True)
    advice = ams(f"{line} --key ema", fails=True).partition("seems to be: ")[2]
    assert advice == "--classes 9,8,7,6,5,4,3,2,1,0" and not Path("theirs").exists()
    assert f"clean accuracy {theirs}% on 200 test images" in ams(f"{line} --key ema {advice}")

    assert clean(ams, "theirs") == theirs
    ams(f"train images-pgd --data d.npz {SMALL} --set init=theirs --out a")
    ams("eval theirs a --attacks pgd5")
    assert "how an imported model was trained is unknown" in ams("report theirs a")
    assert "whole test set" in ams("export theirs --name Doe2027Stage", fails=True)
    assert "ams import" in ams("eval a --surrogate w.pt", fails=True)
    assert "imported model" in ams(f"train images-pgd --data d.npz {SMALL} --out theirs", fails=True)


def test_a_surrogate_with_its_classes_in_another_order_is_as_good_as_any(ams, theirs):
    described = "--model small --mean 0.3 --std 0.4 --key ema --classes 9,8,7,6,5,4,3,2,1,0"
    ams(f"import w.pt --data d.npz {described} --out theirs")
    ams(f"train images-pgd --data d.npz {SMALL} --set eps=0.01 --out a")
    ams("eval a --attacks transfer-pgd5 --surrogate theirs --eps 0.2 --out t.csv")
    row = read_csv("t.csv")[0]
    assert float(row["transfer-pgd5"]) < float(row["clean"]) - 20


def test_a_trainers_folder_imports_with_its_best_and_its_averaged_final_weights(ams):
    trainer = trainer_for([AveragingPart()], ModelSpec("small", image_size=8, channels=1).build(), folder="mine")
    trainer.fit()
    assert "ams import" in ams("eval mine", fails=True)
    ams("import mine --model small --normalise none --data DATA --out run")
    assert same_state(load_model("run").state_dict(), trainer.best_state)
    assert same_state(load_model("run/final.safetensors").state_dict(), trainer.step.evaluated_model().state_dict())
    assert "Linf 0.05" in ams("eval run --attacks pgd1")
    ams("report run")
