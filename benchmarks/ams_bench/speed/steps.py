"""Our training step: against the peers', with teachers, and for each method."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from ams_adapters.datasets.classes import numbered
from ams_addon.data.batch import Batch, BatchSource
from ams_addon.methods import PGDAT, AMSPart
from ams_addon.modules import set_memory_format
from ams_addon.training import Pool
from ams_bench.output.progress import duration
from ams_bench.recipes import methods
from ams_bench.recipes.assembly import TrainingInputs, build_trainer
from ams_bench.recipes.parsing import Settings
from ams_bench.recipes.schema import make_config
from ams_bench.speed import peers
from ams_bench.speed.race import CLASSES, Speedup, Work, Workload, race

_EPOCHS = 100
_LAST_STAGE_END = 90
_PAPERS_IMAGES_SEEN = 200 * 50_000


def our_step(workload: Workload, settings: Settings, teachers: int = 1, pseudo_labels: Tensor | None = None) -> Work:
    """A step late in a run, when every part is active. On a GPU it is compiled, as in a long run."""
    timed_settings = {
        "model": workload.model,
        "batch_size": workload.batch_size,
        "epochs": _EPOCHS,
        "compile": workload.device.type == "cuda",
        "optimizer": {"lr": 0.01},
        "schedule": {"kind": "constant"},
    }
    inputs = TrainingInputs(Pool(*workload.data(workload.steps)), numbered(CLASSES), pseudo_labels=pseudo_labels)
    step = build_trainer(make_config(settings | timed_settings), inputs, workload.device)[0].step
    if step.acceleration.channels_last:  # as a trainer has it for the length of an epoch
        set_memory_format(step.model, torch.channels_last)

    batches = _endless(step.context.batches, workload.device)

    def one_step() -> None:
        step(next(batches))

    if any(part.traits.staged for part in step.parts):
        step.begin_epoch(_LAST_STAGE_END)
        one_step()
        for part in step.parts:
            for _ in range(teachers * part.ams.bank.interval if isinstance(part, AMSPart) else 1):
                part.end_epoch()
    step.begin_epoch(_EPOCHS - 1)
    return workload.repeated(one_step)


def _endless(batches: BatchSource, device: torch.device) -> Iterator[Batch]:
    for epoch in itertools.count(1):
        yield from batches.epoch(epoch, device)


def against_peers(workload: Workload) -> Iterator[Speedup]:
    """A PGD-10 step against torchattacks and ART."""
    rivals = {
        "a torchattacks loop": peers.torchattacks_step(workload, tuned=False),
        "that loop, hand-tuned": peers.torchattacks_step(workload, tuned=True),
        "ART's AdversarialTrainer": peers.art_steps(peers.art_trainer(workload, trades=False), workload),
    }
    ours = {"ours": our_step(workload, {})}
    timings = race("step", ours | {name: work for name, work in rivals.items() if work}, workload)
    for name in rivals:
        note = "" if name in timings else peers.TORCHATTACKS_MISSING
        yield Speedup("PGD-10 step", timings["ours"], name, timings.get(name), note)


def with_teachers(workload: Workload) -> Iterator[Speedup]:
    """A PGD-10 step with nine teachers, against one with none. So small a gap needs the rounds of a race of its own."""
    steps = {
        "ours": our_step(workload, {}),
        "taught": our_step(workload, {AMSPart.key: {}}, teachers=9),
        "in turn": our_step(workload, {AMSPart.key: {"teachers_per_step": 1}}, teachers=9),
    }
    timings = race("ams", steps, workload)
    added = (timings["taught"].seconds / timings["ours"].seconds - 1) / 2  # the schedule averages 4.5 teachers
    whole_run = duration(timings["ours"].seconds * (1 + added) * _PAPERS_IMAGES_SEEN / workload.batch_size)
    note = f"AMS adds {added:+.1%} over the paper's schedule, whose steps would take {whole_run}"
    yield Speedup("PGD-10 step, nine teachers", timings["taught"], "our step without them", timings["ours"], note)
    note = f"AMS adds {timings['in turn'].seconds / timings['ours'].seconds - 1:+.1%}"
    yield Speedup("the same, one teacher a step", timings["in turn"], "our step without them", timings["ours"], note)


def each_method(workload: Workload) -> Iterator[Speedup]:
    """Every supervised objective in the table of methods, and every part added to PGD-AT, against plain PGD-AT."""
    base = PGDAT.key
    settings: dict[str, Settings] = {}
    for key, objective in methods.objectives().items():
        if objective.traits.needs_labels and not objective.traits.trains_new_head:
            settings[key] = {"method": key}
    for key, part in methods.parts().items():
        if not part.traits.observes_only:
            settings[f"{base}-{key}"] = {key: {}}
    timings = race("methods", {name: our_step(workload, each) for name, each in settings.items()}, workload)
    for name in filter(lambda each: each != base, settings):
        note = f"{timings[name].seconds / timings[base].seconds - 1:+.0%}"
        yield Speedup(f"{name} step", timings[name], f"our {base} step", timings[base], note)
