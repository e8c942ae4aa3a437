"""Our training step: against the peers', with teachers, and for each method."""

import warnings
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from ams_addon.methods import AMSPart
from ams_addon.training import Pool
from ams_bench.assembly import Split, build_trainer
from ams_bench.config import make_config
from ams_bench.data import Dataset
from ams_bench.progress import duration
from ams_bench.recipes import resolve
from ams_bench.speed import peers
from ams_bench.speed.race import Comparison, Work, Workload, race

_METHODS = ("trades", "mart", "pgd-awp", "trades-awp", "pgd-s2o", "trades-s2o", "pgd-ema", "pgd-ls")
_RIVALS = tuple(f"pgd-{name}" for name in ("er", "der", "gcr", "dgc", "ewc", "lwf", "sat", "te"))
_EPOCHS = 100


def our_step(workload: Workload, method: str, teachers: int = 0, pseudo_labels: Tensor | None = None) -> Work:
    """A recipe's step late in a run, when every part is active. On a GPU it is compiled, as in a long run."""
    settings = resolve(f"cifar10-{method}", ["optimizer.lr=0.01", "schedule.kind=constant"]) | {
        "model": workload.model,
        "batch_size": workload.batch_size,
        "epochs": _EPOCHS,
        "compile": workload.device.type == "cuda",
    }
    pool = Pool(*workload.data())
    dataset = Dataset(pool, None, [str(label) for label in range(10)])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer, _ = build_trainer(
            make_config(settings), dataset, Split(pool, np.arange(2)), workload.device, None, pseudo_labels
        )
    step, batches = trainer.step, trainer.step.batches
    if method in _RIVALS:  # they act once a stage has ended
        step.begin_epoch(_EPOCHS - 10)
        step(next(batches.epoch(1, workload.device)))
        if method == "pgd-lwf":
            teachers = 1
        else:
            step.end_epoch()
    for part in step.parts:
        if isinstance(part, AMSPart):
            for _ in range(teachers * part.ams.bank.interval):
                part.ams.end_epoch()
    step.begin_epoch(_EPOCHS - 1)
    return workload.repeated(lambda: step(next(batches.epoch(1, workload.device))))


def against_peers(workload: Workload) -> Iterator[Comparison]:
    rivals = {
        "a torchattacks loop": peers.torchattacks_step(workload, tuned=False),
        "that loop with autocast and channels-last": peers.torchattacks_step(workload, tuned=True),
        "ART's AdversarialTrainer": peers.art_steps(peers.art_trainer(workload, trades=False), workload),
    }
    ours = {"ours": our_step(workload, "pgd"), "taught": our_step(workload, "pgd-ams", teachers=9)}
    timings = race("step", ours | {name: work for name, work in rivals.items() if work}, workload)
    for name in rivals:
        note = "" if name in timings else peers.TORCHATTACKS_MISSING
        yield Comparison("PGD-10 step", timings["ours"], name, timings.get(name), note)
    added = (timings["taught"].seconds / timings["ours"].seconds - 1) / 2  # the schedule averages 4.5 teachers
    whole_run = duration(timings["ours"].seconds * (1 + added) * 200 * 50_000 / workload.batch_size)
    note = f"AMS adds {added:+.1%} over the paper's schedule, whose steps would take {whole_run}"
    yield Comparison("PGD-10 step, nine teachers", timings["taught"], "our step without them", timings["ours"], note)


def each_method(workload: Workload) -> Iterator[Comparison]:
    timings = race("methods", {method: our_step(workload, method) for method in ("pgd", *_METHODS, *_RIVALS)}, workload)
    for method in (*_METHODS, *_RIVALS):
        base = "trades" if method.startswith("trades-") else "pgd"
        note = f"{timings[method].seconds / timings[base].seconds - 1:+.0%}"
        yield Comparison(f"{method} step", timings[method], f"our {base} step", timings[base], note)
