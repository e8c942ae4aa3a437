"""Makes a run of someone else's checkpoint, or of a `Trainer`'s folder."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

import ams_addon
from ams_adapters.datasets import Dataset
from ams_adapters.weights.foreign import trainer_checkpoints
from ams_adapters.weights.ours import Weights, read_weights
from ams_addon.attacks import ThreatModel
from ams_addon.attacks.threat import UNIT_BOUNDS, Bounds
from ams_addon.contract.errors import UserError
from ams_addon.storage.checkpoint import Checkpoint
from ams_addon.storage.digest import digest, file_digest, state_digest
from ams_addon.training import Acceleration
from ams_bench.devices import device_name, start_device
from ams_bench.evaluating.foreign import ForeignOptions
from ams_bench.evaluating.images import select_images, sized_for
from ams_bench.evaluating.request import EvaluationRequest
from ams_bench.evaluating.targets import predictions
from ams_bench.output.progress import say
from ams_bench.recipes.schema import Config, make_config
from ams_bench.runs.current import TodaysFiles
from ams_bench.runs.folder import Run
from ams_bench.runs.lineage import UNKNOWN_PAST
from ams_bench.runs.record import RUN_VERSION, RunRecord
from ams_bench.runs.sources import DataSource, EvaluationSource, LabelledImages

_IMAGES_CHECKED = 10_000


def import_run(path: Path, folder: Path, data: DataSource, request: EvaluationRequest, foreign: ForeignOptions) -> Run:
    """Write the run, and print each checkpoint's clean accuracy. The same file may be imported there again."""
    if not path.exists():
        raise UserError(f"There is no checkpoint at {path}.")
    if Run(path).exists:
        raise UserError(f"{path} is a run already.")
    if path.is_dir() and not Run(path).has_checkpoint:
        raise UserError(f"{path} is a folder with no Trainer's checkpoint.pt. Name the file that holds the weights.")
    path = path / "checkpoint.pt" if path.is_dir() else path
    ours = read_weights(path)
    if ours is None:
        foreign.check_describes(path)
    _check_free(Run(folder), path)

    files = TodaysFiles()
    data = data if ours is None else sized_for(ours, data, files)
    dataset = files.dataset(data)
    classes = ours.classes if ours and ours.classes else foreign.class_names(dataset)
    if ours is None:
        names = trainer_checkpoints(path) if foreign.key is None else []
        checkpoints = {name: foreign.open(path, classes, dataset.input_shape, key=name) for name in names}
        checkpoints = checkpoints or {"best": foreign.open(path, classes, dataset.input_shape)}
    else:
        checkpoints = {"best": replace(ours, classes=classes, input_shape=ours.input_shape or dataset.input_shape)}
    accuracies = {name: _clean_accuracy(weights, data, files, foreign) for name, weights in checkpoints.items()}

    is_images = len(dataset.input_shape) == 3
    trainer_state = Checkpoint(path.parent).load() if len(checkpoints) > 1 else None
    threat = request.threat(_trained_under(trainer_state, UNIT_BOUNDS if is_images else None))
    data = data if is_images else replace(data, layout="signals")
    record = _record(path, checkpoints, _config(checkpoints["best"], data, threat))
    with Run(folder).locked():
        run = Run(folder)
        _check_free(run, path)
        run.write_record(record)
        for name, weights in checkpoints.items():
            described = replace(weights, run=record.identity, pixel_range=weights.pixel_range or data.pixel_range)
            replace(described, lineage=weights.lineage or UNKNOWN_PAST).save(run.weights_path(name))
        if trainer_state is not None:
            run.write_history(trainer_state["history"])
        run.mark_finished()
    for name, accuracy in accuracies.items():
        say(f"{run.name} ({name}): clean accuracy {accuracy}")
    return run


def _check_free(run: Run, path: Path) -> None:
    """An earlier import of the same file, perhaps with a wrong option, may be replaced."""
    run.check_usable()
    if run.exists and run.record.imported != str(path.resolve()):
        raise UserError(f"{run.folder} holds another run. Choose another --out.")
    if run.exists and run.record.contents.get("imported file") != file_digest(path):
        raise UserError(f"{run.folder} holds an earlier {path.name}, which has changed since. Choose another --out.")


def _trained_under(trainer_state: dict[str, Any] | None, bounds: Bounds | None) -> ThreatModel:
    """The threat model that a `Trainer` recorded, and else the usual one."""
    settings = ((trainer_state or {}).get("provenance") or {}).get("settings", {})
    recorded = {
        key.rpartition(".")[2]: value for key, value in settings.items() if key.endswith(("threat.norm", "threat.eps"))
    }
    return ThreatModel(**recorded, bounds=bounds)


def _clean_accuracy(weights: Weights, data: DataSource, files: TodaysFiles, foreign: ForeignOptions) -> str:
    weights.check_classifies(weights.spec.name)
    classes = list(weights.classes or ())
    dataset = files.dataset(data)
    source = EvaluationSource(data, tuple(classes), weights.spec.channels, _IMAGES_CHECKED)
    has_test_set = dataset.test is not None
    images = select_images(source, files) if has_test_set else _training_images(source, dataset)
    labels = images.pool.all_labels()
    predicted = predictions(weights.build().to(start_device()), images.pool)
    foreign.check_class_order(classes, labels, predicted)
    return f"{(predicted == labels).mean():.2%} on {len(labels):,} {'test' if has_test_set else 'training'} images"


def _training_images(source: EvaluationSource, dataset: Dataset) -> LabelledImages:
    return source.select(replace(dataset, train=None, test=dataset.train))


def _config(weights: Weights, data: DataSource, threat: ThreatModel) -> Config:
    """Only what later commands need is meant: the data, the threat model and the network."""
    reading = {"layout": data.layout, "pixel_range": data.pixel_range, "test_fraction": data.test_fraction}
    where = {"dataset": data.name, "data": data.path, **reading}
    return make_config({**where, "augment": "none", "model": weights.spec.name, "norm": threat.norm, "eps": threat.eps})


def _record(path: Path, checkpoints: dict[str, Weights], config: Config) -> RunRecord:
    best = checkpoints["best"]
    return RunRecord(
        version=RUN_VERSION,
        ams_addon=ams_addon.__version__,
        torch=str(torch.__version__),
        device=device_name(start_device()),
        processes=1,
        acceleration=Acceleration(),
        network=best.spec,
        classes=list(best.classes or ()),
        fingerprint="unknown",
        train_images=0,
        deviations=[],
        held_out=[],
        settings=config.settings(),
        input_shape=best.input_shape,
        contents={"imported file": file_digest(path)},
        identity=digest(state_digest(best.state), asdict(best.spec), best.classes),
        imported=str(path.resolve()),
    )
