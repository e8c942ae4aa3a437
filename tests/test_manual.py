"""Runs the code in the README and the docs."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import typer.main
from PIL import Image

from ams_addon.training import Part
from ams_bench.commands import app
from ams_bench.recipes.pieces import read_recipe
from ams_bench.recipes.schema import make_config
from files import write_tree
from hosts import ART_TRAINERS, X, Y, classifier, our_pgd
from support import Net, same_state
from terminal import digit_arrays

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
pytestmark = pytest.mark.filterwarnings("ignore")


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    guides = (page for page in PAGES if page.name != "api.md")
    return [(page.name, block) for page in guides for block in pattern.findall(page.read_text(encoding="utf-8"))]


def commands(language):
    lines = (line.removeprefix("$ ") for _, block in blocks(language) for line in block.splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("ams ")]


@pytest.mark.parametrize("code", [pytest.param(code, id=page) for page, code in blocks("python")])
def test_python_blocks(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Part, "registry", dict(Part.registry))
    model = Net()
    yours = {  # what the manual assumes the reader has
        "torch": torch,
        "F": torch.nn.functional,
        "model": model,
        "baseline": Net(),
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.01),
        "attack": our_pgd(model),
        "loader": torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y), 12),
        "trainer": ART_TRAINERS["trades"](classifier(), tmp_path),
        "epochs": 2,
        **dict.fromkeys(["x", "generated_x"], X),
        **dict.fromkeys(["y", "generated_y"], Y),
        "x_train": X.numpy(),
        "y_train": Y.numpy(),
    }
    exec(code, yours | {"__name__": __name__})


def test_bash_blocks_on_small_data(digits_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(digits_file, "mine.npz")
    arrays = np.load(digits_file)
    np.savez("1m.npz", image=(255 * arrays["x_test"]).astype(np.uint8), label=arrays["y_test"])
    small = "--data mine.npz --set model=small --set epochs=2 --set batch_size=60 --set train_images=60"
    shrink = {
        "train": small,
        "eval": "--images 4 --checkpoint best",
        "sweep": f"{small} --set attack.steps=1 --set epochs=1 --images 4",
        "reproduce": f"{small} --estimate",
        "bench": "--suite teachers --model small --rounds 1",
    }
    ran = set()
    for words in sorted(
        commands("bash"), key=lambda words: words[0] not in ("train", "sweep")
    ):  # pages share their runs
        if (key := tuple(words)) not in ran:
            ran.add(key)
            assert not app([*words, *shrink.get(words[0], "").split()], standalone_mode=False), words
    assert {"train", "eval", "report", "sweep", "reproduce", "bench"} <= {words[0] for words in ran}


@pytest.mark.parametrize("words", commands("console"), ids=" ".join)
def test_commands_that_need_downloads_a_cluster_or_hours_at_least_parse(words):
    context = typer.main.get_command(app).commands[words[0]].make_context(words[0], words[1:])
    if "recipe" in context.params:
        make_config(read_recipe(context.params["recipe"], context.params["assignments"] or []).settings())


def follow(page, ams, shrink=""):
    """Writes the page's titled files, types its `sh` blocks, and returns what each line printed."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    for name, code in re.findall(r'^```python title="(.*?)"\n(.*?)^```', text, re.MULTILINE | re.DOTALL):
        Path(name).write_text(code)
    lines = [line for name, block in blocks("sh") if name == page for line in block.splitlines()]
    return [
        ams(line.removeprefix("ams ") + (shrink if line.startswith("ams sweep") else ""))
        if line.startswith("ams ")
        else subprocess.check_output([sys.executable, *line.split()[1:]], text=True)
        for line in lines
    ]


def test_from_a_script_with_a_hidden_loss_to_a_verdict(ams, digits_file):
    shutil.copy(digits_file, "mine.npz")
    *_, imported, _, report = follow("walkthrough-script.md", ams)
    assert float(re.search(r"clean accuracy ([\d.]+)%", imported)[1]) > 60
    assert "with against without: Beside “without”, “with” is" in report

    lines = Path("train.py").read_text().splitlines()
    Path("stock.py").write_text("\n".join(line for line in lines if not line.endswith("# +")))
    subprocess.run([sys.executable, "stock.py", "", "stock.pt"], check=True)
    stock, without, with_ams = (torch.load(f"{name}.pt") for name in ("stock", "without", "with"))
    assert same_state(stock, without) and not same_state(stock, with_ams)


@pytest.fixture
def pets(ams):
    arrays = digit_arrays(1000, 100)
    kept = arrays["y_train"] < 3
    enlarged = arrays["x_train"][kept, 0].repeat(4, 1).repeat(4, 2)
    write_tree(Path("pets"), enlarged, arrays["y_train"][kept], ["cat", "dog", "fox"])
    Image.fromarray(arrays["x_test"][arrays["y_test"] == 2][0, 0]).resize((40, 40)).save("photo.jpg")


@pytest.mark.usefixtures("pets")
def test_from_a_folder_of_images_to_a_prediction_from_the_exported_file(ams):
    _, _, predicted, _, served = follow("walkthrough-images.md", ams)
    assert predicted.split()[4] == served.strip() == "fox"


@pytest.mark.usefixtures("pets")
def test_a_model_of_ones_own_learns_those_images(ams):
    assert follow("models.md", ams)[-1].split()[4] == "fox"


def test_from_a_sweep_of_timm_models_to_a_package_that_loads_alone(ams):
    swept, checked = follow("walkthrough-sweep.md", ams, shrink=" --data DATA --set image_size=16 --images 20")
    assert "held-out pgd20" in swept and "timm/test_byobnet" in swept
    assert "The package loads without ams-addon" in checked


def test_yaml_blocks_are_recipes(tmp_path):
    for _, text in blocks("yaml"):
        (tmp_path / "recipe.yaml").write_text(text)
        assert make_config(read_recipe(str(tmp_path / "recipe.yaml")).settings()).epochs


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], anchor


def test_the_api_reference_is_current():
    generated = runpy.run_path(str(ROOT / "docs" / "generate_api.py"))["render"]()
    assert (ROOT / "docs" / "api.md").read_text(encoding="utf-8") == generated, "run python docs/generate_api.py"
