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
from ams_addon.runtime.acceleration import STEPS_THAT_REPAY_A_GRAPH
from ams_addon.runtime.hardware import has_fast_bf16, synchronize
from ams_bench.output.progress import ProgressBar
from ams_bench.output.tables import Cell

Work = Callable[[], object]

CLASSES = 10
_MOST_ROUNDS = 9
_SECONDS_PER_RACE = 24
_FEWEST_ROUNDS_TO_TRUST = 3


@dataclass(frozen=True)
class Workload:
    """The job that every contender does. `run` and `images` are for the suite of attacks.

    Without `rounds`, a race has as many as fit into 24 seconds.
    """

    device: torch.device
    model: str
    batch_size: int
    image_size: int
    rounds: int | None
    run: Path | None = None
    images: int | None = None

    def __post_init__(self) -> None:
        ModelSpec(self.model)

    @property
    def steps(self) -> int:
        """Steps in one timing."""
        return STEPS_THAT_REPAY_A_GRAPH if self.device.type == "cuda" else 1

    def network(self) -> nn.Module:
        """A fresh model on the device, the same each time."""
        with forked_randomness(0):
            return ModelSpec(self.model, CLASSES, self.image_size, mean=(0.5,), std=(0.25,)).build().to(self.device)

    def data(self, batches: int = 1) -> tuple[Tensor, Tensor]:
        """Random images and labels, on the CPU. The time of a step does not depend on what they show."""
        count = batches * self.batch_size
        with forked_randomness(0):
            return torch.rand(count, 3, self.image_size, self.image_size), torch.arange(count) % CLASSES

    def repeated(self, step: Work) -> Work:
        """The work of one timing."""

        def work() -> None:
            for _ in range(self.steps):
                step()

        return work


@dataclass
class Timing:
    """A measurement.

    Args:
        seconds: its length.
        peak_bytes: on a GPU, beyond what was allocated before.
        warm_up: the seconds that the first call took beyond the others, for compilation, capture and checks.
        rounds: how many timings it is the median of, in a race.
    """

    seconds: float
    peak_bytes: int = 0
    warm_up: float = 0.0
    rounds: int | None = None


@dataclass
class Speedup:
    """Our time beside another contender's, which is None if that is not installed."""

    name: str
    ours: Timing
    against: str
    theirs: Timing | None
    note: str = ""

    def __str__(self) -> str:
        if self.theirs is None:
            return f"{self.name} against {self.against}: {self.note}"
        return f"{self.name}: {self.theirs.seconds / self.ours.seconds:.2f} times as fast as {self.against}"

    def row(self) -> list[Cell]:
        """Its line of the table."""
        ours = self.ours
        theirs = self.theirs
        notes = [self.note, f"warm-up {ours.warm_up:.1f} s" if ours.warm_up >= 0.5 else ""]
        if ours.rounds is not None and ours.rounds < _FEWEST_ROUNDS_TO_TRUST:
            notes.append(f"only {ours.rounds} round(s)")
        if ours.peak_bytes and theirs:
            notes.append(f"peak {ours.peak_bytes / 2**20:.0f} against {theirs.peak_bytes / 2**20:.0f} MiB")
        compared = [1000 * theirs.seconds, theirs.seconds / ours.seconds] if theirs else [None, None]
        return [self.name, 1000 * ours.seconds, self.against, *compared, "; ".join(filter(None, notes))]


def usual_batch_size(device: torch.device) -> int:
    """The largest with which the default suites end in about three minutes."""
    if device.type == "cuda":
        return 128
    return 32 if has_fast_bf16(device) else 16


def timed(work: Work, device: torch.device) -> Timing:
    """One call of `work`, to the end of whatever it queued on a GPU."""
    synchronize(device)
    is_cuda = device.type == "cuda"
    if is_cuda:
        torch.cuda.reset_peak_memory_stats(device)
    held = torch.cuda.memory_allocated(device) if is_cuda else 0
    started = time.perf_counter()
    work()
    synchronize(device)
    return Timing(time.perf_counter() - started, torch.cuda.max_memory_allocated(device) - held if is_cuda else 0)


def race(title: str, contenders: Mapping[str, Work], workload: Workload) -> dict[str, Timing]:
    """The median time of one step. Each contender runs `workload.steps` of them a call."""
    torch.backends.cudnn.benchmark = True  # for the peers as well
    samples: dict[str, list[Timing]] = {name: [] for name in contenders}
    turns = 1 + (workload.rounds or _MOST_ROUNDS)  # the first warms up
    with ProgressBar(title) as bar:
        for turn in range(turns):
            bar.update(turn, turns)
            for name, work in contenders.items():
                samples[name].append(timed(work, workload.device))
            spent = sum(sample.seconds for each in samples.values() for sample in each[1:])
            if workload.rounds is None and turn and spent * (turn + 2) / turn > _SECONDS_PER_RACE:
                break
    timings = {}
    for name, (first, *rest) in samples.items():
        median = statistics.median(sample.seconds for sample in rest)
        timings[name] = Timing(median / workload.steps, first.peak_bytes, first.seconds - median, len(rest))
    return timings
