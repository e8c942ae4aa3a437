"""A rough estimate of an experiment's time: passes through the network, counted, times one timed here."""

import re
from collections.abc import Sequence
from functools import cache

import torch

from ams_adapters.networks import ModelSpec
from ams_addon.attacks import PGD
from ams_addon.training import Acceleration
from ams_bench.devices import start_device
from ams_bench.reproduce.laboratory import Job
from ams_bench.reproduce.measures import ACCURACY
from ams_bench.runs import Run
from ams_bench.speed.race import timed

# In half-precision forward passes of one image. An input gradient costs two, a training pass three, float32 double.
_TRAINING_PASSES = {"pgd": 3, "linear": 1, "trades": 7, "mart": 6, "simclr": 6, "advcl": 18}
_PART_PASSES = {"ams": 4.5, "lwf": 1, "awp": 4, "er": 3, "der": 3, "gcr": 6, "dgc": 9, "s2o": 1, "sat": 1, "te": 1}
_ATTACK_PASSES = {"autoattack": 10_000, "fast": 100, "clean": 2}


@cache
def _seconds_per_pass(model: str, shape: tuple[int, ...]) -> float:
    device = start_device()
    count, steps = (128, 5) if device.type == "cuda" else (8, 1)
    network = ModelSpec(model, image_size=shape[1], channels=shape[0]).build().to(device)
    x, y = torch.rand(count, *shape, device=device), torch.zeros(count, dtype=torch.long, device=device)
    with Acceleration.for_hardware(device).checked(network, x).engine(network).frozen() as frozen:
        return min(timed(lambda: PGD(steps=steps)(frozen, x, y), device)[0] for _ in range(3)) / (2 * steps * count)


def _unit(job: Job) -> float:
    model = job.config.model or (job.init and job.init.config.model)
    return _seconds_per_pass(model, job.dataset.image_shape)


def estimated_seconds(jobs: Sequence[Job], columns: Sequence[str], images: int | None) -> tuple[float, float]:
    """Of the training that is left, and of all the evaluation."""
    training = evaluation = 0.0
    distinct = {each.folder: each for row in jobs for each in row.with_prerequisites()}
    for job in distinct.values():
        config = job.config
        attacks = {"simclr": 0, "advcl": 2}.get(config.method, 1)
        passes: float = 2 * attacks * config.attack.steps + _TRAINING_PASSES.get(config.method, 6)
        passes += sum(cost for key, cost in _PART_PASSES.items() if config.options(key) is not None)
        size = min(config.train_images or len(job.dataset.train), len(job.dataset.train))
        validated = len(job.dataset.test or ()) if config.select == "test" else min(size // 10, 1024)
        per_epoch = size * passes + 30 * validated / config.validate_every
        training += _unit(job) * per_epoch * (config.epochs - len(Run(job.folder).history))
    for job in jobs:
        for match in filter(None, map(ACCURACY.fullmatch, columns)):
            passes = _ATTACK_PASSES.get(match[2]) or 3 * int(re.sub(r"\D", "", match[2]))
            evaluation += _unit(job) * passes * (images or len(job.dataset.test or ()))
    return training, evaluation
