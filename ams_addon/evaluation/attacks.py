"""The attacks that an evaluation can name, and how they rank in strength."""

import re
from collections.abc import Iterable

import torch
from torch import Tensor

from ams_addon.attacks import PGD, ThreatModel
from ams_addon.attacks.fast import Standings, audit_survivors, search_by_gradient
from ams_addon.attacks.losses import AttackLoss, carlini_wagner, cross_entropy
from ams_addon.attacks.threat import format_radius
from ams_addon.contract.errors import UserError, unknown
from ams_addon.evaluation.evaluator import Attack, Chunk, Evaluator
from ams_addon.evaluation.model import PreparedModel

NAMES = ("pgd20", "cw20", "autoattack", "fast", "transfer-pgd20", "transfer-cw20")
_PGD_NAME = re.compile(r"(?P<transfer>transfer-)?(?P<loss>pgd|cw)(?P<steps>[1-9]\d{0,3})")
_FAST_BATCHES_PER_CHUNK = 8  # it chooses among a chunk's images, and the more there are, the better it chooses
_FAST_PASSES_PER_IMAGE = 50  # roughly, for the progress bar
_LOSSES: dict[str, AttackLoss] = {"pgd": cross_entropy, "cw": carlini_wagner}


def check_name(name: str) -> None:
    """Refuse anything but an attack's name."""
    if name not in NAMES and not _PGD_NAME.fullmatch(str(name)):
        raise unknown("attack", name, NAMES)


def is_transfer(name: str) -> bool:
    """Whether the attack crafts its examples on a surrogate."""
    return name.startswith("transfer-")


def strength(names: Iterable[str]) -> float:
    """How telling the strongest of these attacks is: 0 without a white-box attack, PGD's steps, or infinite."""

    def of(name: str) -> float:
        match = _PGD_NAME.fullmatch(name)
        if match is None:
            return float("inf")
        return 0 if match["transfer"] else int(match["steps"])

    return max(map(of, names), default=0)


def pgd_attack(name: str, threat: ThreatModel, surrogate: PreparedModel | None) -> Attack:
    """The attack `pgdN`, `cwN`, `transfer-pgdN` or `transfer-cwN`."""
    match = _PGD_NAME.fullmatch(name)
    assert match is not None
    if match["transfer"] and surrogate is None:
        raise UserError(f"{name} needs a surrogate model to craft its examples on.")
    surrogate = surrogate if match["transfer"] else None
    pgd = PGD(threat, steps=int(match["steps"]), allow_short=True)
    loss = _LOSSES[match["loss"]]

    def run(evaluator: Evaluator, rows: Tensor) -> Tensor:
        source = surrogate or evaluator.model

        def climb(x: Tensor, y: Tensor) -> Tensor:
            return pgd.maximise(lambda point: loss(source.exact(point), y), x, check=False)

        def search(chunk: Chunk) -> Tensor:
            return torch.cat(list(map(climb, chunk.x.split(source.batch_size), chunk.y.split(source.batch_size))))

        return evaluator.survivors(name, search, rows, surrogate)

    description = f"{pgd.steps} steps of {format_radius(pgd.step_length)} on {loss.__name__}, uniform start"
    if surrogate is not None:
        description += f", crafted on the surrogate with digest {surrogate.digest}"
    return Attack(name, description, run)


def fast_attack() -> Attack:
    """The attack `fast`."""

    def run(evaluator: Evaluator, rows: Tensor) -> Tensor:
        model = evaluator.model

        def search(chunk: Chunk) -> Tensor:
            approximate = chunk.reporting(model.approximate, _FAST_PASSES_PER_IMAGE)
            exact = approximate if model.approximate is model.exact else model.exact
            standings = Standings(approximate, exact, chunk.x, chunk.y, evaluator.threat, model.batch_size)
            search_by_gradient(standings)
            chunk.audit = audit_survivors(standings)
            return standings.points

        return evaluator.survivors("fast", search, rows, batches_per_chunk=_FAST_BATCHES_PER_CHUNK)

    return Attack("fast", "audited margin search; an estimate of AutoAttack's figure, not AutoAttack", run)
