"""AMS inside other people's loops."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

from ams_adapters.torchattacks import wrap_attack
from ams_addon import AMS
from ams_addon.attacks import PGD
from ams_addon.runtime.hardware import half_precision
from ams_bench.speed import peers
from ams_bench.speed.race import CLASSES, Speedup, Workload, race

_NEVER = 10**9


def art_trainers(workload: Workload) -> Iterator[Speedup]:
    """ART's TRADES with four teachers, with and without `fast`, against stock ART."""
    from ams_adapters.art import with_ams  # slow to import

    trainers: dict[str, Any] = {"stock": peers.art_trainer(workload, trades=True)}
    for name, fast in (("ART's TRADES with four teachers", False), ("the same with fast=True", True)):
        trainers[name] = with_ams(peers.art_trainer(workload, trades=True), interval=1, fast=fast)
        _fill_bank(trainers[name].ams, teachers=4)
    timings = race("art", {name: peers.art_steps(trainer, workload) for name, trainer in trainers.items()}, workload)
    for name in list(trainers)[1:]:
        yield Speedup(name, timings[name], "stock ART without AMS", timings["stock"])


def teacher_loss(workload: Workload) -> Iterator[Speedup]:
    """`ams.loss` against the loop that a user would write."""
    model = workload.network()
    x, y = (tensor.to(workload.device) for tensor in workload.data())
    logits = torch.randn(len(x), CLASSES, device=workload.device, requires_grad=True)
    ams = AMS(model, interval=1, dtype=half_precision(workload.device))
    _fill_bank(ams, teachers=9)
    copies = [copy.deepcopy(model).eval() for _ in range(9)]

    def plain_loop() -> torch.Tensor:
        with torch.no_grad():
            targets = torch.stack([teacher(x).softmax(1) for teacher in copies])
        weights = targets[:, torch.arange(len(y), device=y.device), y]
        divergences = F.kl_div(logits.log_softmax(1).expand_as(targets), targets, reduction="none").sum(2)
        return (divergences * weights / weights.sum(0)).sum(0).mean()

    contenders = {"ours": workload.repeated(lambda: ams.loss(x, logits, y)), "plain": workload.repeated(plain_loop)}
    timings = race("teachers", contenders, workload)
    yield Speedup("ams.loss, nine teachers", timings["ours"], "a float32 loop over copies", timings["plain"])


def attacks_in_a_loop(workload: Workload) -> Iterator[Speedup]:
    """PGD-10 as a user's own loop calls it, against stock torchattacks."""
    model = workload.network()
    ours: dict[str, Any] = {"PGD(threat).on(model)": PGD().on(model)}
    stock = {}
    if peers.has_torchattacks():
        import torchattacks

        stock["stock"] = torchattacks.PGD(model)
        ours["wrap_attack(..., fast=True)"] = wrap_attack(torchattacks.PGD(model), fast=True)
    x, y = (tensor.to(workload.device) for tensor in workload.data())
    contenders = {name: workload.repeated(partial(attack, x, y)) for name, attack in (ours | stock).items()}
    timings = race("loop", contenders, workload)
    note = "" if stock else peers.TORCHATTACKS_MISSING
    for name in ours:
        yield Speedup(name, timings[name], "torchattacks' PGD", timings.get("stock"), note)


def _fill_bank(ams: AMS, teachers: int) -> None:
    """Take that many snapshots, and no more later."""
    for _ in range(teachers):
        ams.end_epoch()
    ams.load_state_dict(ams.state_dict() | {"interval": _NEVER})
