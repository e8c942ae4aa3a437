"""`ams doctor --check`: each accelerated path beside the plain one, on the device at hand."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ams_adapters.datasets import load_dataset
from ams_adapters.networks import ModelSpec
from ams_adapters.robustbench import evaluate
from ams_adapters.torchattacks import wrap_attack
from ams_addon import AMS
from ams_addon.attacks import PGD, ThreatModel
from ams_addon.contract.errors import first_line
from ams_addon.contract.inputs import as_floats
from ams_addon.isolation import forked_randomness
from ams_addon.methods import PGDAT, AMSPart, AWPPart
from ams_addon.runtime.hardware import half_precision
from ams_addon.teachers.copying import frozen_copy
from ams_addon.training import Acceleration, Batches, Pool, Trainer
from ams_bench.output.progress import without_notices
from ams_bench.output.tables import Cell
from ams_bench.speed import peers

HEADER = ["path", "measure", "plain", "accelerated", "seconds", "outcome"]

_THREAT = ThreatModel("Linf", 0.1)
_BATCH = 32
_IMAGES = 8 * _BATCH  # enough steps in an epoch for a graph to be captured and replayed
_EPOCHS = 3
_TOLERANCE = 0.05

Figures = tuple[float, float]  # plain, accelerated


@dataclass(frozen=True)
class Finding:
    """What one path did. It `is_sound` if it agreed with the plain one, or was switched off with a line."""

    path: str
    measure: str
    figures: Figures | None
    seconds: float
    outcome: str
    is_sound: bool

    def row(self) -> list[Cell]:
        """Its line of the table."""
        figures = [f"{figure:.3f}" for figure in self.figures] if self.figures else ["", ""]
        return [self.path, self.measure, *figures, f"{self.seconds:.0f}", self.outcome]


def check_paths(device: torch.device, image_size: int = 32) -> Iterator[Finding]:
    """A finding for each path that this device has, as it comes."""
    trials = _Trials(device, image_size)
    long_run = Acceleration.for_hardware(device, steps=10**6)
    usual = replace(long_run, compile=False)
    alone = [Acceleration(**{name: True}) for name, is_on in vars(usual).items() if is_on]
    for acceleration in dict.fromkeys([*alone, usual, long_run]):
        if acceleration != Acceleration():
            yield _judge(f"training: {acceleration}", "loss", partial(trials.training, acceleration))
    for path, options in (("offloaded teachers", {"offload": True}), ("teachers in turn", {"teachers_per_step": 2})):
        yield _judge(f"training: {path}", "loss", partial(trials.training, usual, **options))
    yield _judge("ams.loss", "100 × the term", trials.teachers)
    yield _judge("PGD.on", "loss after it", trials.our_attack)
    if peers.has_torchattacks():
        yield _judge("wrap_attack, fast", "loss after it", trials.torchattacks)
    yield _judge("ART, fast", "loss after an epoch", trials.art)
    yield _judge("evaluation", "error under PGD-30", partial(trials.evaluation, "pgd30"))
    yield _judge("the attack fast", "error; PGD-30 beside it", partial(trials.evaluation, "fast"), may_exceed=True)


def _judge(path: str, measure: str, trial: Callable[[], Figures], *, may_exceed: bool = False) -> Finding:
    started = time.perf_counter()
    try:
        with _notices() as notices, forked_randomness(0):
            plain, accelerated = trial()
    except Exception as error:  # the table is what a bug report needs
        return Finding(
            path, measure, None, time.perf_counter() - started, f"FAILED: {first_line(error)}", is_sound=False
        )
    agrees = math.isclose(plain, accelerated, rel_tol=_TOLERANCE, abs_tol=0.02) or (may_exceed and accelerated > plain)
    outcome = " ".join(notices) or "ok" if agrees else "DIFFERS"
    return Finding(path, measure, (plain, accelerated), time.perf_counter() - started, outcome, is_sound=agrees)


@contextmanager
def _notices() -> Iterator[list[str]]:
    """Collects, in place of showing them, the lines that say which speed-up was dropped."""
    lines: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        lines.append(record.getMessage())
        return False

    logger = logging.getLogger("ams")
    logger.addFilter(collect)
    try:
        yield lines
    finally:
        logger.removeFilter(collect)


class _Trials:
    """Each returns a figure from the plain path, and the same from an accelerated one. They use enlarged digits."""

    def __init__(self, device: torch.device, image_size: int) -> None:
        self._device = device
        with without_notices():
            x, y = load_dataset("digits", image_size=image_size).training_set().read()
        self._x = as_floats(x[:_IMAGES]).to(device)
        self._y = y[:_IMAGES].to(device)

    def training(self, acceleration: Acceleration, **ams_options: Any) -> Figures:
        return self._plain_run.history[-1]["loss"], self._train(acceleration, **ams_options).history[-1]["loss"]

    def teachers(self) -> Figures:
        def term(**options: Any) -> float:
            student = self._trained_model()
            ams = AMS(student, interval=1, **options)
            ams.end_epoch()
            return 100 * ams.loss(self._x, student(self._x) / 2, self._y).item()

        return term(), term(dtype=half_precision(self._device), offload=True)

    def our_attack(self) -> Figures:
        model = self._trained_model()
        attack = PGD(_THREAT, steps=5)
        return self._loss_after(partial(attack, model), model), self._loss_after(attack.on(model), model)

    def torchattacks(self) -> Figures:
        import torchattacks

        model = self._trained_model()
        stock = torchattacks.PGD(model, _THREAT.eps, _THREAT.default_step, steps=5)
        return self._loss_after(stock, model), self._loss_after(wrap_attack(stock, fast=True), model)

    def art(self) -> Figures:
        from art.attacks.evasion import ProjectedGradientDescent  # slow to import
        from art.defences.trainer import AdversarialTrainerTRADESPyTorch
        from art.estimators.classification import PyTorchClassifier

        from ams_adapters.art import with_ams

        def loss_after_an_epoch(*, fast: bool) -> float:
            model = self._trained_model().requires_grad_()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.002)
            where = "gpu" if self._device.type == "cuda" else "cpu"  # ART knows no other
            classifier = PyTorchClassifier(
                model, nn.CrossEntropyLoss(), self._x.shape[1:], 10, optimizer, clip_values=(0, 1), device_type=where
            )
            steps = {"eps": _THREAT.eps, "eps_step": _THREAT.eps / 2, "max_iter": 2}
            attack = ProjectedGradientDescent(classifier, **steps, batch_size=_BATCH, verbose=False)
            trainer = with_ams(AdversarialTrainerTRADESPyTorch(classifier, attack, beta=1.0), interval=1, fast=fast)
            with forked_randomness(0), peers.without_arts_progress_bars():
                trainer.fit(self._x.cpu().numpy(), self._y.cpu().numpy(), batch_size=4, nb_epochs=1)
            return self._loss_after(lambda x, y: x, model.to(self._device).eval())

        return loss_after_an_epoch(fast=False), loss_after_an_epoch(fast=True)

    def evaluation(self, attack: str) -> Figures:
        result = evaluate(self._trained_model(), (self._x, self._y), eps=_THREAT.eps, attacks=[attack])
        return self._error_under_plain_pgd, 1 - result.worst_case

    @cached_property
    def _error_under_plain_pgd(self) -> float:
        model = self._trained_model()
        return (model(PGD(_THREAT, steps=30)(model, self._x, self._y)).argmax(1) != self._y).float().mean().item()

    @cached_property
    def _plain_run(self) -> Trainer:
        return self._train(Acceleration())

    def _trained_model(self) -> nn.Module:
        return frozen_copy(self._plain_run.step.model)

    def _train(self, acceleration: Acceleration, **ams_options: Any) -> Trainer:
        with forked_randomness(0):
            model = ModelSpec.for_inputs("small", 10, tuple(self._x.shape[1:])).build().to(self._device)
        trainer = Trainer(
            model,
            PGDAT(PGD(_THREAT, steps=3)),
            [AWPPart(gamma=0.005), AMSPart(interval=1, **ams_options)],
            optimizer=torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, fused=self._device.type == "cuda"),
            batches=Batches(Pool(self._x, self._y), _BATCH),
            epochs=_EPOCHS,
            acceleration=acceleration,
        )
        trainer.fit()
        return trainer

    def _loss_after(self, attack: Callable[[Tensor, Tensor], Tensor], model: nn.Module) -> float:
        x_adv = torch.cat(list(map(attack, self._x.split(_BATCH), self._y.split(_BATCH))))
        return F.cross_entropy(model(x_adv), self._y).item()
