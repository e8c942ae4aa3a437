"""Runs a configuration in a folder, resuming whatever is already there."""

import itertools
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

import torch

import ams_addon
from ams_adapters.datasets import Dataset
from ams_adapters.networks import ModelSpec
from ams_addon.contract.errors import UserError, listed
from ams_addon.runtime import ranks
from ams_addon.storage.digest import digest
from ams_addon.storage.files import load_tensors, save_tensors
from ams_addon.storage.provenance import Provenance
from ams_addon.training import LogLine, Trainer
from ams_bench.devices import device_name, start_device
from ams_bench.output.progress import ProgressBar, duration, say
from ams_bench.recipes.assembly import build_trainer
from ams_bench.recipes.defaults import describe_optimizer
from ams_bench.recipes.schema import Config
from ams_bench.runs.folder import CHECKPOINTS, Run
from ams_bench.runs.lineage import as_version_1_read_it
from ams_bench.runs.record import RUN_VERSION, TRAINING_IMAGES, RunRecord, provenance_of
from ams_bench.runs.sources import DataSource
from ams_bench.training.inputs import GatheredInputs, gather_inputs
from ams_bench.training.pseudo_labels import deviations, make_pseudo_labels
from ams_bench.training.publishing import Publisher

_CURE = "Choose another --out."


def train(config: Config, folder: Path, dataset: Dataset | None = None) -> Run:
    """Train, or go on training, and return the finished run. `dataset` spares reading the configuration's again."""
    device = start_device()
    run = Run(folder)
    _check_same_run(run, Provenance(config.deciding_settings()))  # now, since reading the data may take long
    dataset = dataset or DataSource.of(config).load()
    fingerprint = dataset.fingerprint
    if run.exists and run.record.version == 1:
        as_it_was = as_version_1_read_it(dataset, run)
        dataset, fingerprint = (dataset, fingerprint) if as_it_was is None else (as_it_was, run.record.fingerprint)
    _check_same_run(run, Provenance(contents={TRAINING_IMAGES: fingerprint}))
    gathered = gather_inputs(config, dataset, run.record if run.exists else None)
    _check_same_run(run, provenance_of(config, fingerprint, gathered.contents))

    is_done = run.exists and _is_done(run)
    is_done = all(ranks.gather_objects(is_done))  # every rank has seen the folder before the first one writes to it
    is_first = ranks.rank() == 0
    if is_done and run.record.settings in (None, config.settings()):
        say(f"{run.name} is already finished.")
        return run
    with ExitStack() as stack:
        if is_first:
            stack.enter_context(run.locked())
            run = Run(folder)  # another command may have got here first
        if is_done:
            say(f"{run.name} is already finished.")
            if is_first:
                run.write_record(replace(run.record, settings=config.settings()))  # its files have moved
        else:
            _train(run, config, dataset, fingerprint, gathered, device, stack)
    ranks.barrier()  # the final weights exist before any rank goes on
    return Run(folder)


def _check_same_run(run: Run, now: Provenance) -> None:
    run.check_usable()
    if not run.exists:
        return
    if run.record.imported:
        raise UserError(f"{run.folder} holds an imported model. {_CURE} To fine-tune it: --set init={run.folder}")
    run.provenance().check_resumed_by(now, run.folder, _CURE)


def _is_done(run: Run) -> bool:
    """Whether there is nothing to train and nothing to restore. Weights that are not this run's are refused."""
    for checkpoint in CHECKPOINTS:
        if run.weights_path(checkpoint).exists():
            run.weights(checkpoint)
    if not run.finished:
        return False
    missing = run.files_to_restore()
    if missing and not run.has_checkpoint:
        say(f"{run.name} has lost {listed(missing)}, and has no checkpoint.pt to restore that from.")
    return not (missing and run.has_checkpoint)


def _train(
    run: Run,
    config: Config,
    dataset: Dataset,
    fingerprint: str,
    gathered: GatheredInputs,
    device: torch.device,
    stack: ExitStack,
) -> None:
    is_first = ranks.rank() == 0
    inputs = gathered.inputs
    labels_file = run.folder / "pseudo_labels.pt"
    if config.objective.traits.needs_pseudo_labels:
        is_stored = ranks.gather_objects(labels_file.exists())[0]
        inputs.pseudo_labels = (
            load_tensors(labels_file) if is_stored else make_pseudo_labels(config, dataset, gathered, device, train)
        )
        gathered.contents = gathered.contents | {"pseudo-labels": digest(inputs.pseudo_labels)}
    provenance = provenance_of(config, fingerprint, gathered.contents)
    if is_first:
        _check_same_run(run, provenance)
    trainer, spec = build_trainer(config, inputs, device, folder=run.folder, provenance=provenance)

    publisher = None
    if is_first:
        if not run.exists:
            run.write_record(_new_record(config, dataset, gathered, trainer, spec, provenance))
        elif run.record.version > 1:
            run.write_record(replace(run.record, settings=config.settings()))
        if inputs.pseudo_labels is not None and not labels_file.exists():
            save_tensors(inputs.pseudo_labels, labels_file)
        publisher = Publisher(run, trainer, gathered.lineage, stack)
    resumed = f", resuming after epoch {len(trainer.history)}" if trainer.history else ""
    say(
        f"{run.name}: {spec.name} on {device} ({trainer.step.acceleration}), {describe_optimizer(config)}, "
        f"{config.threat}, {config.epochs} epoch(s){resumed}"
    )
    _fit(run.name, trainer, publisher)


def _new_record(
    config: Config,
    dataset: Dataset,
    gathered: GatheredInputs,
    trainer: Trainer,
    spec: ModelSpec,
    provenance: Provenance,
) -> RunRecord:
    return RunRecord(
        version=RUN_VERSION,
        ams_addon=ams_addon.__version__,
        torch=str(torch.__version__),
        device=device_name(trainer.step.context.device),
        processes=ranks.world_size(),
        acceleration=trainer.step.acceleration,
        network=spec,
        classes=dataset.classes,
        fingerprint=dataset.fingerprint,
        train_images=len(gathered.inputs.train),
        deviations=deviations(config),
        held_out=gathered.held_out.tolist(),
        settings=config.settings(),
        input_shape=dataset.input_shape,
        contents=gathered.contents,
        identity=digest(asdict(provenance)),
    )


def _fit(name: str, trainer: Trainer, publisher: Publisher | None) -> None:
    steps_per_epoch = len(trainer.step.context.batches)
    steps_done = itertools.count(len(trainer.history) * steps_per_epoch + 1)

    def on_epoch(line: LogLine) -> None:
        if publisher is not None:
            publisher.catch_up()
        text = f"epoch {line['epoch']}/{trainer.epochs}  loss {line['loss']:.3f}  teachers {line['teachers']}"
        if "val_clean" in line:
            text += f"  clean {line['val_clean']:.1%}  PGD-20 {line['val_pgd20']:.1%}"
        say(f"{text}  about {duration(line['train_seconds'] * (trainer.epochs - line['epoch']))} left")

    if publisher is not None:
        publisher.catch_up()
    with ProgressBar(name) as bar:
        trainer.fit(
            lambda: bar.update(next(steps_done), trainer.epochs * steps_per_epoch),
            on_epoch,
            save_in_background=trainer.step.context.device.type != "cpu",  # whose cores have nothing else to do
        )
    if publisher is not None:
        publisher.finish()
