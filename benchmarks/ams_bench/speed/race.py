"""Interleaved timing. Contenders timed one after another differ by a quarter from drift alone."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from ams_adapters.networks import ModelSpec
from ams_addon.isolation import forked_randomness
from ams_addon.training.acceleration import STEPS_THAT_REPAY_A_GRAPH
from ams_bench.devices import start_device
from ams_bench.progress import progress
from ams_bench.tables import Cell

Work = Callable[[], object]


@dataclass(frozen=True)
class Workload:
    device: torch.device
    model: str
    batch_size: int
    image_size: int
    rounds: int
    run: Path | None = None
    images: int | None = None

    @classmethod
    def on_this_machine(
        cls, model: str, batch_size: int | None, image_size: int, rounds: int, run: Path | None, images: int | None
    ) -> "Workload":
        device = start_device()
        ModelSpec(model)
        return cls(device, model, batch_size or (128 if device.type == "cuda" else 32), image_size, rounds, run, images)

    @property
    def steps(self) -> int:
        """Steps in one timing."""
        return STEPS_THAT_REPAY_A_GRAPH if self.device.type == "cuda" else 1

    def network(self) -> nn.Module:
        with forked_randomness(0):
            return ModelSpec(self.model, image_size=self.image_size, mean=(0.5,), std=(0.25,)).build().to(self.device)

    def data(self, batches: int = 1) -> tuple[Tensor, Tensor]:
        """Random images: the time of a step does not depend on what they show."""
        with forked_randomness(0):
            count = batches * self.batch_size
            return torch.rand(count, 3, self.image_size, self.image_size), torch.arange(count) % 10

    def repeated(self, work: Work) -> Work:
        return lambda: [work() is None for _ in range(self.steps)]


@dataclass
class Timing:
    seconds: float
    warm_up: float  # what the first call took beyond the others: compilation, capture, checks
    peak_bytes: int  # on a GPU, beyond what was allocated before


@dataclass
class Comparison:
    name: str
    ours: Timing
    against: str
    theirs: Timing | None
    note: str = ""

    def row(self) -> list[Cell]:
        notes = [self.note, f"warm-up {self.ours.warm_up:.1f} s" if self.ours.warm_up >= 0.5 else ""]
        if self.ours.peak_bytes and self.theirs:
            notes.append(f"peak {self.ours.peak_bytes / 2**20:.0f} against {self.theirs.peak_bytes / 2**20:.0f} MiB")
        theirs = [1000 * self.theirs.seconds, self.theirs.seconds / self.ours.seconds] if self.theirs else [None, None]
        return [self.name, 1000 * self.ours.seconds, self.against, *theirs, "; ".join(filter(None, notes))]


def timed(work: Work, device: torch.device) -> tuple[float, int]:
    """Seconds, and peak bytes on a GPU."""
    if gpu := device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    held, started = torch.cuda.memory_allocated() if gpu else 0, time.perf_counter()
    work()
    if gpu:
        torch.cuda.synchronize()
    return time.perf_counter() - started, torch.cuda.max_memory_allocated() - held if gpu else 0


def race(title: str, contenders: Mapping[str, Work], workload: Workload) -> dict[str, Timing]:
    """The median time of one step. Each contender runs `workload.steps` of them a call."""
    torch.backends.cudnn.benchmark = True  # for the peers as well
    samples: dict[str, list[tuple[float, int]]] = {name: [] for name in contenders}
    with progress(title) as update:
        for turn in range(workload.rounds + 1):
            update(turn, workload.rounds + 1)
            for name, work in contenders.items():
                samples[name].append(timed(work, workload.device))
    timings = {}
    for name, ((first, peak), *rest) in samples.items():
        median = statistics.median(seconds for seconds, _ in rest)
        timings[name] = Timing(median / workload.steps, first - median, peak)
    return timings
