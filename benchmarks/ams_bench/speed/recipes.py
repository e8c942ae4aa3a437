"""The race to an accuracy: what each recipe has reached after how many seconds of training."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from ams_adapters.datasets import Dataset
from ams_adapters.robustbench import evaluate
from ams_addon.contract.errors import UserError
from ams_addon.isolation import forked_randomness
from ams_addon.storage.files import write_file
from ams_bench.output.progress import ProgressBar, duration, say
from ams_bench.output.tables import Cell, Table
from ams_bench.recipes.assembly import TrainingInputs, build_batches, build_trainer
from ams_bench.recipes.networks import fresh_network
from ams_bench.recipes.pieces import read_recipe
from ams_bench.recipes.schema import Config
from ams_bench.report import figures
from ams_bench.runs.sources import DataSource
from ams_bench.speed import peers
from ams_bench.speed.race import timed
from ams_bench.training.configuring import configure
from ams_bench.training.inputs import gather_inputs

SIGNATURE = ("racer", "seconds")
LOOP = "torchattacks"
_LOOPS_RECIPE = "cifar10-pgd model=small epochs=30"
_POINTS_OF_THE_LOOP = 10


@dataclass(frozen=True)
class Point:
    """A model's accuracies, as fractions, after `seconds` of training."""

    racer: str
    epochs: int
    seconds: float
    clean: float
    robust: float


@dataclass(frozen=True)
class Course:
    """What all racers share: the `data`, if not their recipe's own, and how their models are judged."""

    device: torch.device
    data: Path | None
    attack: str
    images: int


def race_recipes(racers: Sequence[str], course: Course) -> list[Point]:
    """Train each racer in turn, and print its points as they come. Judging them is not timed.

    A racer is a recipe's name and any `KEY=VALUE` settings. The name "torchattacks" stands for a plain float32 loop.
    """
    configs = [_configure(racer, course) for racer in racers]  # any slip shows before the first has trained
    points = []
    for racer, config in zip(racers, configs, strict=True):
        name, *settings = racer.split()
        title = " ".join([name, *(setting for setting in settings if not setting.startswith("epochs="))])
        dataset = DataSource.of(config).load()
        inputs = replace(gather_inputs(config, dataset).inputs, validation=None)
        train = _train_plain_loop if name == LOOP else _train_recipe
        for epochs, seconds, model in train(config, inputs, course.device):
            point = Point(title, epochs, seconds, *_accuracies(model, dataset, config, course))
            say(f"  {title}: {point.robust:.1%} robust after {epochs} epoch(s), {duration(seconds)}")
            points.append(point)
    return points


def race_table(points: Sequence[Point], attack: str) -> Table:
    """A row for each point, in percent."""
    rows: list[list[Cell]] = [
        [each.racer, each.epochs, each.seconds, 100 * each.clean, 100 * each.robust] for each in points
    ]
    return Table(["racer", "epochs", "seconds", "clean", attack], rows, SIGNATURE)


def save_plot(points: Sequence[Point], path: Path) -> None:
    """Robust accuracy against time, as SVG. Runs that differ only in length share a line."""
    series: dict[str, list[tuple[float, float]]] = {}
    for point in sorted(points, key=lambda point: point.seconds):
        series.setdefault(point.racer, []).append((point.seconds, 100 * point.robust))
    panel = figures.Panel("Robust accuracy (%)", "seconds of training", series)
    write_file(path, figures.side_by_side([panel], log_x=True))


def _configure(racer: str, course: Course) -> Config:
    name, *settings = racer.split()
    if name == LOOP:
        if not peers.has_torchattacks():
            raise UserError(f"torchattacks is {peers.TORCHATTACKS_MISSING}")
        if any(setting.partition("=")[0] not in ("epochs", "model", "seed", "train_images") for setting in settings):
            raise UserError("The plain loop takes only the settings epochs, model, seed and train_images.")
        name, *own = _LOOPS_RECIPE.split()
        settings = own + settings
    return configure(read_recipe(name, settings).with_values({"data": course.data} if course.data else {}))


def _train_recipe(
    config: Config, inputs: TrainingInputs, device: torch.device
) -> Iterator[tuple[int, float, nn.Module]]:
    """Only the end counts: the schedule is made for the run's length."""
    started = time.perf_counter()
    trainer, _ = build_trainer(config, inputs, device)
    with ProgressBar(config.method) as bar:
        trainer.fit(on_epoch=lambda line: bar.update(line["epoch"], config.epochs))
    yield config.epochs, time.perf_counter() - started, trainer.step.evaluated_model()


def _train_plain_loop(
    config: Config, inputs: TrainingInputs, device: torch.device
) -> Iterator[tuple[int, float, nn.Module]]:
    seconds = 0.0
    with forked_randomness(config.seed):
        model = fresh_network(config, inputs.train, inputs.classes, device)[0].to(device)
        epochs = peers.torchattacks_epochs(model, build_batches(config, inputs), config.epochs)
        for epoch in range(1, config.epochs + 1):
            seconds += timed(epochs.__next__, device).seconds
            if (config.epochs - epoch) % max(config.epochs // _POINTS_OF_THE_LOOP, 1) == 0:
                yield epoch, seconds, model


def _accuracies(model: nn.Module, dataset: Dataset, config: Config, course: Course) -> tuple[float, float]:
    threat = config.threat
    test_set = dataset.test_set(course.images).read()
    result = evaluate(model, test_set, threat.norm, threat.eps, [course.attack], bounds=threat.bounds)
    return result.accuracy["clean"], result.worst_case
