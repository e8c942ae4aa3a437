"""Runs a sweep's cells through submitit: on Slurm, or in subprocesses of this machine."""

import os
import shlex
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch

from ams_addon.contract.errors import UserError
from ams_addon.runtime.hardware import default_device
from ams_bench.output.errors import one_line
from ams_bench.output.progress import say

Cell = Callable[[], str | None]  # returns the reason for a failure

CLUSTERS = ("slurm", "local")
_DEFAULTS = {"timeout_min": 24 * 60}
_SLURM_DEFAULTS = {"name": "ams", "gpus_per_node": 1, "cpus_per_task": 4, "mem_gb": 32, "slurm_max_num_timeout": 20}
_FOR_THE_CONSTRUCTOR = ("max_num_timeout", "python", "max_pickle_size_gb")


def submit(cells: Sequence[Cell], logs: Path, cluster: str, resources: dict[str, Any]) -> list[str | None]:
    """Run the cells, wait for them, and return what each did. `resources` are submitit's parameters."""
    if cluster == "local":
        return _run_here(cells, logs, _DEFAULTS | resources)
    defaults = {name: value for name, value in _SLURM_DEFAULTS.items() if not _is_replaced(name, resources)}
    executor = _executor(logs, cluster, _DEFAULTS | defaults | resources)
    try:
        jobs = executor.submit_array(list(cells))
    except RuntimeError as error:
        asked = ", ".join(f"{name}={value}" for name, value in (defaults | resources).items())
        raise UserError(f"Slurm refused the jobs ({error}). They asked for {asked}; see --resource.") from error
    say(f"Submitted {len(jobs)} job(s). Their logs are in {logs}.")
    return list(map(_outcome, jobs))


def _is_replaced(default: str, resources: dict[str, Any]) -> bool:
    """Slurm refuses two ways of asking for one thing, such as `mem` and `mem_per_cpu`."""
    words = {"gpus_per_node": ("gpus", "gres"), "cpus_per_task": ("cpus",), "mem_gb": ("mem",)}.get(default, ())
    return any(name.removeprefix("slurm_").startswith(words) for name in resources)


def _run_here(cells: Sequence[Cell], logs: Path, resources: dict[str, Any]) -> list[str | None]:
    """One cell at a time on each GPU; or without any, one at a time."""
    gpus = _visible_gpus()
    free: SimpleQueue[Any] = SimpleQueue()
    for gpu in gpus:
        # submitit's own option takes only numbers, and counts them among all the machine's GPUs.
        python = f"env CUDA_VISIBLE_DEVICES={shlex.quote(gpu)} {shlex.quote(sys.executable)}"
        free.put(_executor(logs, "local", {"local_python": python} | resources))

    def run(cell: Cell) -> str | None:
        executor = free.get()
        try:
            return _outcome(executor.submit(cell))
        finally:
            free.put(executor)

    say(f"Running {len(cells)} job(s), {len(gpus)} at a time. Their logs are in {logs}.")
    pool = ThreadPoolExecutor(len(gpus))
    try:
        return list(pool.map(run, cells))
    finally:
        pool.shutdown(cancel_futures=True)  # after Ctrl-C, no further cell starts


def _visible_gpus() -> list[str]:
    """A value of `CUDA_VISIBLE_DEVICES` for each subprocess that may run at once."""
    if default_device().type != "cuda":
        return [""]
    count = torch.cuda.device_count()
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]
    is_chosen = ":" in os.environ.get("AMS_DEVICE", "")  # its number must mean the same GPU there
    return [",".join(names)] if is_chosen else [name.strip() for name in names]


def _executor(logs: Path, cluster: str, resources: dict[str, Any]) -> Any:
    import submitit

    parameters = dict(resources)
    own = [name for name in parameters if name.partition("_")[2] in _FOR_THE_CONSTRUCTOR]
    try:
        executor = submitit.AutoExecutor(logs, cluster=cluster, **{name: parameters.pop(name) for name in own})
        executor.update_parameters(**parameters)
    except (RuntimeError, NameError, ValueError, AssertionError) as error:
        raise UserError(f"Cannot submit to {cluster}: {error}") from error
    return executor


def _outcome(job: Any) -> str | None:
    crash = job.exception()
    return one_line(crash) if crash else job.result()
