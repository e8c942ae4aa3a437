"""Sets the attack "fast" against stock AutoAttack and Constraint Relaxation, on a panel of models.

    python benchmarks/panel/run.py FILES WORK [NAME ...]

FILES holds cifar10.npz, cifar100.npz, mnist.npz (x_test and y_test suffice) and the three checkpoints that
`third_party.py` lists. The other models are trained into WORK. Names choose a part of the panel.
"""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from third_party import CHECKPOINTS, load_checkpoint
from torch import nn

from ams_adapters.datasets import load_dataset
from ams_adapters.weights import load_model
from ams_addon.attacks import ThreatModel
from ams_addon.contract.inputs import as_floats
from ams_bench.devices import start_device
from ams_bench.output.tables import Cell, Table
from ams_bench.speed.attacks.contest import RIVAL, STOCK, hold_contest

IMAGES = 1000
HEADER = [
    *("model", "threat", "clean", "AutoAttack", "rival", "fast", "broken by the audit", "may be left"),
    *("times as fast as AutoAttack", "the rival's passes over ours"),
]

COMMON = "model=small select=last schedule.kind=onecycle schedule.warmup=0.3 schedule.per_step=true"
SHORT = f"{COMMON} epochs=5 train_images=15000 attack.steps=3 attack.step_fraction=0.5"
# One step from the clean image, at a large radius: it overfits catastrophically in its last epochs.
COLLAPSING = (
    f"{COMMON} attack.steps=1 attack.step_fraction=1 attack.start=clean attack.mode=batch "
    "augment=none eps=24/255 optimizer.lr=0.3 recover=false"
)


@dataclass(frozen=True)
class Member:
    """A model of the panel. One without a `recipe` is someone else's."""

    data: str
    threat: ThreatModel
    recipe: str = ""
    settings: str = ""


USUAL = ThreatModel("Linf", "8/255")
SMALL = ThreatModel("Linf", "2/255")
L2 = ThreatModel("L2", 0.5)
TUNED_ON = {
    "wong": Member("mnist", ThreatModel("Linf", 0.3)),
    "resnet2b": Member("cifar10", SMALL),
    "pgd": Member("cifar10", USUAL, "pgd", SHORT),
    "cifar100": Member("cifar100", USUAL, "pgd", f"{SHORT} epochs=8"),
    "collapsed": Member("cifar10", SMALL, "pgd", f"{COLLAPSING} epochs=5 seed=1"),
}
HELD_BACK = {
    "convex": Member("mnist", ThreatModel("Linf", 0.1)),
    "one-step": Member("cifar10", USUAL, "pgd", f"{SHORT} attack.steps=1 attack.step_fraction=1.25 epochs=8"),
    "trades": Member("cifar10", USUAL, "trades", SHORT),
    "cifar100-l2": Member("cifar100", L2, "pgd-l2", f"{SHORT} eps=0.5 epochs=8"),
    "vit": Member("cifar10", USUAL, "pgd", f"{SHORT} model=timm/test_vit"),
    "undefended": Member("cifar10", ThreatModel("Linf", "1/255"), "pgd", f"{SHORT} attack.steps=0 attack.start=clean"),
    "collapsed-2": Member("cifar10", SMALL, "pgd", f"{COLLAPSING} epochs=6 seed=2"),
}
PANEL = TUNED_ON | HELD_BACK


def obtain(name: str, files: Path, work: Path) -> nn.Module:
    """The member's model. Ours are trained, unless they already have been."""
    if name in CHECKPOINTS:
        return load_checkpoint(name, files)
    member = PANEL[name]
    command = [sys.executable, "-m", "ams_bench", "train", f"images-{member.recipe}"]
    command += ["--data", str(files / f"{member.data}.npz"), "--out", str(work / name)]
    command += [f"--set={setting}" for setting in member.settings.split()]
    subprocess.run(command, check=True, stdout=sys.stderr)
    return load_model(work / name / "final.safetensors")


def measure(name: str, files: Path, work: Path) -> list[Cell]:
    """The member's row, from the first test images. Accuracies are percentages."""
    member = PANEL[name]
    device = start_device()
    model = obtain(name, files, work).to(device)
    x, y = load_dataset(None, files / f"{member.data}.npz", test_only=True).test_set().read()
    entries = hold_contest(
        ["fast", RIVAL, STOCK], model, as_floats(x[:IMAGES]).to(device), y[:IMAGES].to(device), member.threat
    )
    fast = entries["fast"]
    rival = entries.get(RIVAL)
    (result,) = fast.evaluations
    assert result.audit is not None and result.may_be_left is not None
    percent = 100 / result.images
    return [
        name,
        str(member.threat),
        100 * result.accuracy["clean"],
        percent * entries[STOCK].robust,
        None if rival is None else percent * rival.robust,
        percent * fast.robust,
        percent * sum(result.audit.broken.values()),
        100 * result.may_be_left,
        entries[STOCK].seconds / fast.seconds,
        None if rival is None else rival.passes / fast.passes,
    ]


def main(files: str, work: str, *names: str) -> None:
    """Print a Markdown table, a row at a time."""
    print(Table(HEADER, []).markdown(), end="")
    for name in names or PANEL:
        row = measure(name, Path(files), Path(work))
        print(Table(HEADER, [row]).markdown_rows(), end="", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
