"""Several attacks on one model and the same images: how many images each leaves, and at what cost."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ams_adapters.robustbench import evaluate
from ams_addon.attacks import ThreatModel
from ams_addon.attacks.threat import UNIT_BOUNDS
from ams_addon.evaluation.result import Evaluation
from ams_addon.isolation import forked_randomness
from ams_addon.teachers.copying import frozen_copy
from ams_bench.output.progress import ProgressBar
from ams_bench.speed.attacks.relaxation import constraint_relaxation
from ams_bench.speed.race import timed

STOCK = "stock pyautoattack"
RIVAL = "Constraint Relaxation"
_RIVALS_BATCH = 250  # AutoAttack's default too


@dataclass
class Entry:
    """One attack's outcome.

    Args:
        robust: the images that it left standing.
        passes: of one image through the model; forward and backward count as one each.
        seconds: with its setting up.
        evaluations: for our attacks, what `evaluate` returned.
    """

    robust: int = 0
    passes: int = 0
    seconds: float = 0.0
    evaluations: list[Evaluation] = field(default_factory=list)

    def __deepcopy__(self, memo: Any) -> "Entry":
        return self  # the evaluator's copies of a model count into the same entry


def hold_contest(
    names: Sequence[str], model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, *, turns: int = 1
) -> dict[str, Entry]:
    """`names` are STOCK, RIVAL and our attacks'. They take `turns` on slices of the images, which evens out drift.

    The rival is left out under threats for which it is not defined.
    """
    suits_rival = threat.norm == "Linf" and threat.bounds == UNIT_BOUNDS
    entries = {name: Entry() for name in names if name != RIVAL or suits_rival}
    torch.backends.cudnn.benchmark = False  # attacks shrink their batches as images fall
    with ProgressBar("attacks") as bar:
        for turn, (images, labels) in enumerate(zip(x.chunk(turns), y.chunk(turns), strict=True)):
            for name, entry in entries.items():
                bar.update(turn, turns, name)
                counted = _Counted(frozen_copy(model), entry).eval()
                entry.seconds += timed(partial(_attack, name, counted, images, labels, threat), x.device).seconds
    return entries


class _Counted(nn.Module):
    def __init__(self, model: nn.Module, entry: Entry) -> None:
        super().__init__()
        self.model = model
        self.entry = entry

    def forward(self, x: Tensor) -> Tensor:
        logits = self.model(x)
        self._count(logits)
        if logits.requires_grad:
            logits.register_hook(self._count)
        return logits

    def _count(self, batch: Tensor) -> None:
        self.entry.passes += len(batch)


def _attack(name: str, model: _Counted, x: Tensor, y: Tensor, threat: ThreatModel) -> None:
    entry = model.entry
    if name not in (STOCK, RIVAL):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Robust accuracy may be overstated")
            entry.evaluations.append(evaluate(model, (x, y), threat.norm, threat.eps, [name], bounds=threat.bounds))
        entry.robust += int(entry.evaluations[-1].survivors.sum())
        return
    with forked_randomness(0):
        entry.robust += _left_by_stock(model, x, y, threat) if name == STOCK else _left_by_rival(model, x, y, threat)


def _left_by_stock(model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel) -> int:
    import pyautoattack

    suite = pyautoattack.AutoAttack(model, norm=threat.norm, eps=threat.eps, seed=0, device=x.device)
    return int((suite.run_standard_evaluation(x, y)[1] == y).sum())


def _left_by_rival(model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel) -> int:
    robust = 0
    for images, labels in zip(x.split(_RIVALS_BATCH), y.split(_RIVALS_BATCH), strict=True):
        correct = model(images).argmax(1) == labels
        if correct.any():
            found = constraint_relaxation(model, images[correct], labels[correct], threat.eps)
            robust += int((model(found).argmax(1) == labels[correct]).sum())
    return robust
