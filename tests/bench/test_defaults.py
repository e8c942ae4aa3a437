"""What is asked for is what runs: steps, optimisers, and methods from outside."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from ams_addon import UserError
from ams_addon.contract.options import NonNegative
from ams_addon.training import Part, Traits
from ams_bench.recipes.pieces import catalogue, read_recipe
from ams_bench.runs.folder import Run
from ams_bench.training import job
from ams_bench.training.configuring import configure
from terminal import SMALL


def config_of(recipe, *assignments):
    return configure(read_recipe(recipe, assignments))


@pytest.mark.parametrize("change", ["eps=8/255", "eps=16/255", "attack.steps=2", "norm=L2"])
def test_every_recipes_steps_can_reach_its_radius(change):
    for name in [
        *(name for name in catalogue() if name.startswith("cifar10-") and "vit" not in name),
        "cifar10-quick-l2",
    ]:
        config = config_of(name, change, "model=small")
        attack = config.build_attack()
        reach = attack.steps * attack.step_length / config.eps
        assert reach >= (0.5 if attack.start == "uniform" else 1) - 1e-9 or not attack.steps, name
    assert config_of("cifar10-quick").build_attack().step_length == pytest.approx(3 / 255)


def test_a_given_step_that_falls_short_is_refused_unless_it_is_meant():
    with pytest.raises(UserError, match="cover 12% of the radius"):
        config_of("cifar10-quick-l2", "attack.step_size=3/255")
    meant = config_of("cifar10-quick-l2", "attack.step_size=3/255", "attack.allow_short=true")
    assert meant.build_attack().step_length == 3 / 255


@pytest.mark.parametrize(
    ("recipe", "assignments", "expected"),
    [
        ("cifar10-pgd", ["model=timm/resnet18"], ("sgd", 0.1)),
        ("cifar10-pgd", ["model=timm/convnext_atto"], ("adamw", 5e-4)),
        ("tinyimagenet-pgd", ["model=vit"], ("adamw", 5e-4)),
        ("cifar10-pgd", ["model=timm/resnet18", "pretrained=true"], ("sgd", 0.01)),
        ("cifar10-pgd", ["model=timm/convnext_atto", "pretrained=true"], ("adamw", 1e-4)),
        ("cifar10-pgd", ["model=timm/convnext_atto", "optimizer.name=sgd"], ("sgd", 0.1)),
        ("cifar10-pgd", ["model=timm/convnext_atto", "optimizer.lr=1e-3"], ("adamw", 1e-3)),
        ("cifar10-pgd", ["optimizer.name=adamw"], ("adamw", 5e-4)),
        ("cifar10-trades-vit", [], ("sgd", 0.1)),
    ],
)
def test_the_optimiser_suits_the_model(recipe, assignments, expected):
    optimizer = config_of(recipe, *assignments).optimizer
    assert (optimizer.name, optimizer.lr) == expected


@pytest.mark.slow
def test_train_and_sweep_make_the_same_run_and_init_is_fine_tuned_on_its_own_network(ams):
    options = f"images-pgd --data DATA {SMALL} --set epochs=1 --set image_size=16 --set model=timm/test_convnext"
    assert "adamw at 0.0005" in ams(f"train {options} --out a")
    ams(f"sweep {options} --grid seed=0 --attacks pgd1 --out s")
    assert Path("a/final.safetensors").read_bytes() == Path("s/seed=0/final.safetensors").read_bytes()
    tuning = "--set image_size=16 --set epochs=1 --set attack.steps=1 --set init=a"
    assert "timm/test_convnext" in ams(f"train images-pgd --data DATA {tuning} --out b")
    assert Run.open(Path("b")).config.optimizer.lr == 1e-4


def test_two_parts_with_teachers_keep_their_own_entries_in_the_log(ams):
    ams(f"train images-pgd-ams-lwf --data DATA {SMALL} --out a")
    line = Run.open(Path("a")).history[-1]
    assert (line["teachers"], line["teacher_epochs"], len(line["teacher_share"])) == (2, [1, 2], 2)
    assert (line["lwf_teachers"], line["lwf_teacher_epochs"]) == (1, [2])
    ams("report a")


def test_a_method_from_outside_brings_its_own_ranges_and_constraints(ams, monkeypatch):
    monkeypatch.setattr(Part, "registry", dict(Part.registry))

    @dataclass(eq=False)
    class Penalty(Part, key="penalty"):
        start: NonNegative = 7.0  # elsewhere that name is a fraction

        traits = Traits(needs_attack=True)

        def edit_loss(self, result):
            result.terms["penalty"] = self.start + 0 * result.loss

    ams(f"train images-pgd --data DATA {SMALL} --set penalty.start=30 --out a")
    assert Run.open(Path("a")).history[-1]["penalty"] == pytest.approx(30)
    for assignments, message in (
        (["penalty.start=-1"], "at least 0"),
        (["penalty={}", "attack.steps=0"], "makes none"),
    ):
        with pytest.raises(UserError, match=message):
            config_of("cifar10-pgd", *assignments)


def test_an_installed_package_adds_a_method_through_its_entry_point(tmp_path):
    (tmp_path / "theirs.py").write_text("from ams_addon.training import Part\nclass Idle(Part, key='idle'): pass\n")
    (tmp_path / "theirs-1.dist-info").mkdir()
    (tmp_path / "theirs-1.dist-info/METADATA").write_text("Name: theirs\nVersion: 1\n")
    (tmp_path / "theirs-1.dist-info/entry_points.txt").write_text("[ams_addon.methods]\nidle = theirs:Idle\n")
    (tmp_path / "recipe.yaml").write_text("idle: {}")
    shown = subprocess.check_output([sys.executable, "-m", "ams_bench", "recipes", "recipe.yaml"], cwd=tmp_path)
    assert b"idle: {}" in shown


def test_a_bug_of_ours_keeps_its_traceback(ams, monkeypatch):
    monkeypatch.setattr(job, "gather_inputs", lambda *_: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        ams("train images-pgd --data DATA --out a")
