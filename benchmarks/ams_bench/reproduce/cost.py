"""A rough estimate of an experiment's time: passes through the network, counted, times one that is timed here."""

import re
from collections.abc import Iterable, Sequence
from functools import cache

import torch

from ams_adapters.networks import ModelSpec
from ams_addon.attacks import PGD
from ams_addon.data.splitting import MAX_HELD_OUT
from ams_addon.training import Acceleration
from ams_bench.devices import start_device
from ams_bench.reproduce.measures import ACCURACY_COLUMN
from ams_bench.reproduce.planning import PlannedRun
from ams_bench.runs.folder import Run
from ams_bench.speed.race import timed

# In half-precision forward passes of one image. An input gradient costs two, and float32 doubles the cost.
_PASSES_PER_ATTACK_STEP = 2
_PASSES_PER_VALIDATED_IMAGE = 30
_PASSES_PER_EVALUATION_STEP = 3
_PASSES_PER_TEST_IMAGE = {"autoattack": 10_000, "fast": 100, "clean": 2}


def training_seconds(runs: Iterable[PlannedRun]) -> float:
    """Of the training that is left of these runs and their prerequisites."""
    distinct = {each.folder: each for run in runs for each in run.with_prerequisites()}
    total = 0.0
    for run in distinct.values():
        config = run.config
        passes: float = _PASSES_PER_ATTACK_STEP * config.objective.traits.attacks * config.attack.steps
        passes += config.objective.traits.passes
        passes += sum(kind(**(config.options(key) or {})).passes() for key, kind in config.parts.items())
        available = len(run.dataset.training_set())
        images = min(config.train_images or available, available)
        validated = len(run.dataset.test or ()) if config.select == "test" else min(available // 10, MAX_HELD_OUT)
        per_epoch = images * passes + _PASSES_PER_VALIDATED_IMAGE * validated / config.validate_every
        epochs_done = len(Run(run.folder).history) if Run(run.folder).exists else 0
        total += _seconds_per_pass(run.model, run.dataset.input_shape) * per_epoch * (config.epochs - epochs_done)
    return total


def evaluation_seconds(runs: Iterable[PlannedRun], columns: Sequence[str], images: int | None) -> float:
    """Of measuring all these columns for each run."""
    attacks = [match["attack"] for match in map(ACCURACY_COLUMN.fullmatch, columns) if match]
    passes = sum(_PASSES_PER_TEST_IMAGE.get(name) or _PASSES_PER_EVALUATION_STEP * _steps(name) for name in attacks)
    per_run = (
        _seconds_per_pass(run.model, run.dataset.input_shape) * (images or len(run.dataset.test or ())) for run in runs
    )
    return passes * sum(per_run)


def _steps(attack: str) -> int:
    return int(re.sub(r"\D", "", attack))


@cache
def _seconds_per_pass(model: str, shape: tuple[int, ...]) -> float:
    device = start_device()
    count = 128 if device.type == "cuda" else 8
    attack = PGD(steps=5 if device.type == "cuda" else 1)
    network = ModelSpec.for_inputs(model, 10, shape).build().to(device)
    x = torch.rand(count, *shape, device=device)
    y = torch.zeros(count, dtype=torch.long, device=device)
    with Acceleration.for_hardware(device).checked(network, x).engine(network).for_attack() as attacked:
        seconds = min(timed(lambda: attack(attacked, x, y), device).seconds for _ in range(3))
    return seconds / (_PASSES_PER_ATTACK_STEP * attack.steps * count)
