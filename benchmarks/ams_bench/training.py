"""`ams train`: runs a configuration in a folder, resuming whatever is already there."""

import itertools
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

import ams_addon
from ams_adapters.networks import ModelSpec
from ams_adapters.weights import save_weights
from ams_addon.forgetting import ForgettingTracker
from ams_addon.methods.advcl import ContrastiveModel
from ams_addon.training import Trainer, ranks
from ams_addon.training.checkpoint import load_tensors, save_tensors
from ams_bench.assembly import Split, build_trainer
from ams_bench.config import Config
from ams_bench.data import Dataset, load_dataset
from ams_bench.devices import start_device
from ams_bench.forgetting import save_forgetting
from ams_bench.progress import duration, progress, say
from ams_bench.pseudo_labels import deviation, make_pseudo_labels
from ams_bench.runs import Run
from ams_bench.tensorboard import TensorBoardLog


def train(config: Config, folder: Path, dataset: Dataset | None = None) -> Run:
    device, run = start_device(), Run(folder)
    run.check_accepts(config)
    dataset = dataset or load_dataset(config.dataset, config.data, config.image_size)
    if (folder / "run.json").exists() and run.record["fingerprint"] != dataset.fingerprint:
        raise ValueError(f"{folder} was trained on other images or labels than these. Choose another --out.")
    if run.finished:
        say(f"{run.name} is already finished.")
        return run
    split = Split.of(config, dataset)
    ranks.gather_objects(None)  # every rank has seen the folder before the first one writes to it

    with ExitStack() as stack:
        if writes := ranks.rank() == 0:
            stack.enter_context(run.locked())
        pseudo_labels, stored = None, folder / "pseudo_labels.pt"
        if config.method == "advcl" and stored.exists():
            pseudo_labels = load_tensors(stored)
        elif config.method == "advcl":
            pseudo_labels = make_pseudo_labels(config, dataset, split.train, device, partial(train, dataset=dataset))
        trainer, spec = build_trainer(config, dataset, split, device, folder, pseudo_labels)
        if writes:
            run.begin(config, _record(config, dataset, split, trainer, spec))
            if pseudo_labels is not None:
                save_tensors(pseudo_labels, stored)
        _fit(run, trainer, spec, stack.enter_context(TensorBoardLog(folder / "tensorboard")) if writes else None)
        if writes:
            _finish(run, trainer, spec)
    ranks.gather_objects(None)  # the final weights exist before any rank goes on
    return run


def _record(config: Config, dataset: Dataset, split: Split, trainer: Trainer, spec: ModelSpec) -> dict[str, Any]:
    device = trainer.step.device
    return {
        "ams_addon": ams_addon.__version__,
        "torch": str(torch.__version__),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "processes": ranks.world_size(),
        "acceleration": asdict(trainer.step.acceleration),
        "network": asdict(spec),
        "classes": dataset.classes,
        "fingerprint": dataset.fingerprint,
        "train_images": len(split.train),
        "deviations": list(filter(None, [deviation(config)])),
        "held_out": split.held_out.tolist(),
    }


def _fit(run: Run, trainer: Trainer, spec: ModelSpec, board: TensorBoardLog | None) -> None:
    step, done = trainer.step, len(trainer.history)
    resumed = f", resuming after epoch {done}" if done else ""
    say(f"{run.name}: {spec.name} on {step.device} ({step.acceleration}), {step.epochs} epoch(s){resumed}")
    published_best = 0

    def publish() -> None:
        """Everything here derives from the checkpoint, so a kill halfway is mended on resume."""
        nonlocal published_best
        if board is not None and trainer.history:
            run.write_history(trainer.history)
            board.catch_up(trainer.history)
            if trainer.best_epoch != published_best:
                save_weights(run.folder / "best.safetensors", trainer.best_state, spec)
                published_best = trainer.best_epoch

    def on_epoch(record: dict[str, Any]) -> None:
        publish()
        line = f"epoch {record['epoch']}/{step.epochs}  loss {record['loss']:.3f}  teachers {record['teachers']}"
        if "val_clean" in record:
            line += f"  clean {record['val_clean']:.1%}  PGD-20 {record['val_pgd20']:.1%}"
        say(f"{line}  about {duration(record['train_seconds'] * (step.epochs - record['epoch']))} left")

    publish()
    counter = itertools.count(done * len(step.batches) + 1)
    with progress(run.name) as update:
        trainer.fit(lambda: update(next(counter), step.epochs * len(step.batches)), on_epoch)


def _finish(run: Run, trainer: Trainer, spec: ModelSpec) -> None:
    for part in trainer.step.parts:
        if isinstance(part, ForgettingTracker):
            save_forgetting(part, run.folder)
    model = trainer.step.evaluated_model()
    if isinstance(model, ContrastiveModel):  # without labels nothing is validated, so the best epoch is the last
        for name in ("best", "final"):
            save_weights(run.folder / f"{name}.safetensors", model.encoder().state_dict(), spec, trained_head=False)
    else:
        save_weights(run.folder / "final.safetensors", model.state_dict(), spec)
