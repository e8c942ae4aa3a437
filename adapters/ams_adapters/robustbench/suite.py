"""The attacks that an evaluation can name."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ams_adapters.robustbench import autoattack
from ams_adapters.robustbench.subject import Subject
from ams_adapters.suggest import unknown
from ams_addon.attacks import PGD, ThreatModel
from ams_addon.attacks.pgd import carlini_wagner, cross_entropy
from ams_addon.attacks.search import margin_search
from ams_addon.attacks.threat import format_radius

_GRADIENT_ATTACK = re.compile(r"(transfer-)?(pgd|cw)([1-9]\d{0,3})")
NAMES = ("pgd20", "cw20", "autoattack", "fast", "transfer-pgd20", "transfer-cw20")


@dataclass(frozen=True)
class Attack:
    """`run(x, y, seed, tick)` returns candidates, which the evaluation verifies. `tick` takes the share done."""

    key: str
    description: str
    run: Callable[[Tensor, Tensor, int, Callable[[float], None]], Tensor]


def check_name(name: str) -> None:
    if name not in NAMES and not _GRADIENT_ATTACK.fullmatch(name):
        raise unknown("attack", name, NAMES)


def build_attack(name: str, subject: Subject, surrogate: Subject | None, threat: ThreatModel) -> Attack:
    if name == "autoattack":
        key, description = autoattack.describe(subject.classes)
        return Attack(key, description, partial(autoattack.run, subject, threat))
    if name == "fast":
        return Attack(
            name,
            "targeted margin search; an estimate of AutoAttack's figure, not AutoAttack",
            lambda x, y, *_: margin_search(subject.quick, subject.exact, x, y, threat, subject.batch_size),
        )
    match = _GRADIENT_ATTACK.fullmatch(name)
    assert match
    if (source := surrogate if match[1] else subject) is None:
        raise ValueError(f"{name} needs a surrogate model to craft its examples on.")
    pgd, loss = PGD(threat, steps=int(match[3])), cross_entropy if match[2] == "pgd" else carlini_wagner

    def run(x: Tensor, y: Tensor, *_: object) -> Tensor:
        chunks = zip(x.split(source.batch_size), y.split(source.batch_size), strict=True)
        return torch.cat([pgd(source.exact, images, labels, loss) for images, labels in chunks])

    description = f"{pgd.steps} steps of {format_radius(threat.default_step)} on {loss.__name__}, uniform start"
    return Attack(name, description + (", crafted on a surrogate" if match[1] else ""), run)
