"""The suites by name, and the table that they fill."""

from collections.abc import Callable, Iterable, Sequence

import torch

from ams_addon.contract.errors import unknown
from ams_addon.training import Acceleration
from ams_bench.devices import device_name
from ams_bench.output.progress import say
from ams_bench.output.tables import Table
from ams_bench.speed import advcl, plugins, steps
from ams_bench.speed.attacks.suite import evaluations
from ams_bench.speed.race import Speedup, Workload

SIGNATURE = ("against", "times as fast")
RACE = "race"  # of recipes, which has a table of its own
SUITES: dict[str, Callable[[Workload], Iterable[Speedup]]] = {
    "step": steps.against_peers,
    "ams": steps.with_teachers,
    "art": plugins.art_trainers,
    "teachers": plugins.teacher_loss,
    "loop": plugins.attacks_in_a_loop,
    "attacks": evaluations,
    "methods": steps.each_method,
    "advcl": advcl.pretraining_step,
}


def announce_hardware(device: torch.device) -> None:
    """Print what is measured on."""
    hardware = f"CPU, {torch.get_num_threads()} threads" if device.type == "cpu" else device_name(device)
    say(f"{hardware}; torch {torch.__version__}; {Acceleration.for_hardware(device, steps=10**6)}")


def check_names(names: Sequence[str]) -> None:
    """Refuse an unknown suite."""
    for name in set(names) - {*SUITES, RACE}:
        raise unknown("suite", name, [*SUITES, RACE])


def run_suites(names: Sequence[str], workload: Workload) -> Table:
    """Print each ratio as it comes, and return a row for each comparison."""
    say(f"{workload.model}, {workload.image_size} pixels, batch {workload.batch_size}")
    rows = []
    for name in names:
        for speedup in SUITES[name](workload):
            say(f"  {speedup}")
            rows.append(speedup.row())
    return Table(["ours", "ms", "against", "ms", "times as fast", "note"], rows, SIGNATURE)
