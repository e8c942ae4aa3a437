"""Evaluates what was named: a run, whose results are stored in its folder; a weights file; or a zoo model."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from ams_adapters.cache import cache_folder
from ams_adapters.datasets.classes import are_numbers, numbered, positions
from ams_adapters.robustbench import imagenet_test_set
from ams_adapters.robustbench.leaderboard import usual_radius
from ams_adapters.robustbench.sources import ModelSource, is_zoo_name, load_source
from ams_adapters.weights.ours import Weights
from ams_addon.attacks import ThreatModel
from ams_addon.attacks.threat import UNIT_BOUNDS, parse_norm
from ams_addon.contract.errors import UserError
from ams_addon.data.pool import Pool
from ams_addon.evaluation.model import PreparedModel
from ams_addon.networks.wrapped import Reordered
from ams_addon.runtime import ranks
from ams_addon.storage.digest import file_digest
from ams_addon.storage.provenance import Lineage
from ams_bench.devices import start_device
from ams_bench.evaluating.foreign import ForeignOptions
from ams_bench.evaluating.images import in_the_datas_order, select_images, sized_for, with_test_share
from ams_bench.evaluating.measuring import measure
from ams_bench.evaluating.request import EvaluationRequest
from ams_bench.runs.current import TodaysFiles, caveats, count_seen
from ams_bench.runs.folder import Run, runs_within
from ams_bench.runs.lineage import UNKNOWN_PAST, lineage_of, open_our_weights, open_weights
from ams_bench.runs.results import Result, in_light_of
from ams_bench.runs.sources import DataSource, EvaluationSource, LabelledImages

logger = logging.getLogger("ams")

DEFAULT_DATASET = "cifar10"
_IMAGENET_CLASSES = 1000


def evaluate_targets(
    targets: Sequence[Path], request: EvaluationRequest, foreign: ForeignOptions, preprocessing: str
) -> dict[str, list[Result]]:
    """The results of each run, sweep's folder, weights file or zoo name, by name."""
    for path in targets:
        if not (path.exists() or is_zoo_name(path)):
            raise UserError(f"There is no run or weights file at {path}.")
    runs = runs_within(path for path in targets if path.is_dir())
    classifiers = {name: run for name, run in runs.items() if not run.config.pretrains} or runs
    files = TodaysFiles()
    results = {name: evaluate_run(run, request, files, foreign) for name, run in classifiers.items()}
    others = [path for path in targets if not path.is_dir()]
    names_differ = len({path.name for path in others}) == len(others)
    for path in others:
        results[path.name if names_differ else str(path)] = [evaluate_file(path, request, foreign, preprocessing)]
    return results


def evaluate_run(
    run: Run, request: EvaluationRequest, files: TodaysFiles | None = None, foreign: ForeignOptions | None = None
) -> list[Result]:
    """A result for each checkpoint, stored in the run's folder. Of `foreign`, only new names for the classes count."""
    device = start_device()
    files = files or TodaysFiles()
    threat = request.threat(run.config.threat)
    checkpoints = {name: run.weights(name) for name in request.checkpoints or run.checkpoints}
    digests = {name: file_digest(run.weights_path(name)) for name in checkpoints}
    first = next(iter(checkpoints.values()))
    first.check_classifies(run.folder)
    lineage = lineage_of(first, run)

    own_data = DataSource.of(run.config)
    data = sized_for(first, request.data.applied_to(own_data), files)
    if (data.path, data.name) != (own_data.path, own_data.name):
        data = with_test_share(data, lineage, files)
    classes = _renamed(run.record.classes, foreign or ForeignOptions(), data, files)
    source = EvaluationSource(data, tuple(classes), first.spec.channels, request.images)
    source, columns = in_the_datas_order(source, files)
    images = select_images(source, files)
    surrogate = _open_surrogate(request.surrogate, source.classes)

    is_writable = os.access(run.folder, os.W_OK)
    if not is_writable:
        logger.warning("%s is read-only, so these results are not stored in it.", run.folder)
    chunks = run.folder / "evaluations" / "chunks" if is_writable else cache_folder("evaluations")
    results = []
    for name, weights in checkpoints.items():
        model = weights.build() if columns is None else Reordered(weights.build(), columns)
        result = measure(
            f"{run.name} ({name})", model.to(device), images, threat, request, surrogate=surrogate, chunks=chunks
        )
        result = _described(result, weights.lineage or lineage, images, run)
        results.append(replace(result, checkpoint=name, weights=digests[name], source=source, columns=columns))
        if is_writable and ranks.rank() == 0:
            results[-1].add_to(run)
    ranks.barrier()
    known = files.results_of(run).results
    return [in_light_of(result, known) for result in results]


def evaluate_file(path: Path, request: EvaluationRequest, foreign: ForeignOptions, preprocessing: str) -> Result:
    """The result of a weights file, ours or someone else's, or of a zoo model. `preprocessing` is for ImageNet."""
    device = start_device()
    files = TodaysFiles()
    dataset_name = request.data.dataset or DEFAULT_DATASET
    weights, run = (None, None) if is_zoo_name(path) else open_weights(path)
    if weights is None and not is_zoo_name(path):
        foreign.check_describes(path)
    lineage = UNKNOWN_PAST if weights is None else lineage_of(weights, run)

    classes: Sequence[str]
    if dataset_name == "imagenet":
        classes = numbered(_IMAGENET_CLASSES)
        images = _imagenet(request, preprocessing)
    else:
        data = request.data.applied_to(DataSource(dataset_name))
        data = with_test_share(data if weights is None else sized_for(weights, data, files), lineage, files)
        classes = _classes_of(weights, foreign, data, files)
        channels = files.dataset(data).input_shape[0] if weights is None else weights.spec.channels
        images = select_images(EvaluationSource(data, tuple(classes), channels, request.images), files)

    threat = request.threat(_usual_threat(dataset_name, request, images))
    if is_zoo_name(path):
        model = load_source(path, threat.norm, dataset_name)
    else:
        knows_classes = weights is not None and weights.classes is not None
        weights = weights or foreign.open(path, classes, images.pool.image_shape)
        weights.check_classifies(path)
        model = weights.build().to(device)
        if not knows_classes:
            foreign.check_class_order(classes, images.pool.all_labels(), predictions(model, images.pool))
    surrogate = _open_surrogate(request.surrogate, classes)
    result = measure(path.name, model, images, threat, request, surrogate=surrogate, chunks=cache_folder("evaluations"))
    return _described(result, lineage, images, run)


def predictions(model: nn.Module, pool: Pool) -> np.ndarray:
    """The class that the model names for each image."""
    x, _ = pool.read()
    with PreparedModel(model, x) as prepared:
        return prepared.logits(x).argmax(1).cpu().numpy()


def _usual_threat(dataset: str, request: EvaluationRequest, images: LabelledImages) -> ThreatModel:
    """Only images have bounds."""
    norm = parse_norm(request.norm or "Linf")
    radius = usual_radius(norm, dataset)
    return ThreatModel(norm, radius, UNIT_BOUNDS if len(images.pool.image_shape) == 3 else None)


def _described(result: Result, lineage: Lineage, images: LabelledImages, run: Run | None) -> Result:
    return replace(result, seen=count_seen(lineage, images.pool.ids()), caveats=caveats(lineage, run))


def _classes_of(
    weights: Weights | None, foreign: ForeignOptions, data: DataSource, files: TodaysFiles
) -> Sequence[str]:
    if weights is not None and weights.classes is not None:
        return _renamed(weights.classes, foreign, data, files)
    classes = foreign.class_names(files.dataset(data))
    if weights is not None and len(classes) != weights.spec.classes:
        raise UserError(
            f"The model has {weights.spec.classes} classes, and the data {len(classes)}. "
            "Name the model's, in the order of its logits: --classes A,B,..."
        )
    return classes


def _renamed(classes: Sequence[str], foreign: ForeignOptions, data: DataSource, files: TodaysFiles) -> Sequence[str]:
    if foreign.classes is None:
        return classes
    names = foreign.class_names(files.dataset(data))
    if len(names) != len(classes):
        raise UserError(f"--classes names {len(names)} classes, and the model has {len(classes)}.")
    return names


def _imagenet(request: EvaluationRequest, preprocessing: str) -> LabelledImages:
    if request.data.path is None:
        raise UserError("ImageNet cannot be downloaded. Pass the folder that holds val/ with --data.")
    pool = Pool(*imagenet_test_set(request.data.path / "val", request.images, preprocessing))
    return LabelledImages(pool, "imagenet" if request.images is None else None)


def _open_surrogate(path: Path | None, classes: Sequence[str]) -> ModelSource | None:
    if path is None or is_zoo_name(path):
        return path
    weights, _ = open_our_weights(path)
    weights.check_classifies(path)
    if weights.classes is None or are_numbers(weights.classes) != are_numbers(classes):
        return weights.build()
    return Reordered(weights.build(), positions(classes, weights.classes, "The model", "the surrogate"))
