"""`ams bench`: this package beside its peers, timed in turn within one process."""

from collections.abc import Callable, Iterable, Sequence

import torch

from ams_adapters.suggest import unknown
from ams_addon.training import Acceleration
from ams_bench.progress import say
from ams_bench.speed import advcl, attacks, plugins, steps
from ams_bench.speed.race import Comparison, Workload
from ams_bench.tables import Table

__all__ = ["Workload", "run_suites"]

SUITES: dict[str, Callable[[Workload], Iterable[Comparison]]] = {
    "step": steps.against_peers,
    "art": plugins.art_trainers,
    "teachers": plugins.teacher_loss,
    "attacks": attacks.evaluations,
    "methods": steps.each_method,
    "advcl": advcl.pretraining_step,
}


def run_suites(names: Sequence[str], workload: Workload) -> Table:
    for name in set(names) - SUITES.keys():
        raise unknown("suite", name, SUITES)
    device = workload.device
    hardware = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    )
    say(f"{hardware}; torch {torch.__version__}; {Acceleration.for_hardware(device, steps=10**6)}")
    say(f"{workload.model}, {workload.image_size} pixels, batch {workload.batch_size}; medians of {workload.rounds}")
    rows = [comparison.row() for name in names for comparison in SUITES[name](workload)]
    return Table(["ours", "ms", "against", "ms", "times as fast", "note"], rows)
