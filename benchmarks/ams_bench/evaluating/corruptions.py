"""`ams eval --corruptions`: accuracy on CIFAR-C or ImageNet-C."""

from pathlib import Path
from statistics import fmean

from torch import nn

from ams_adapters.datasets.classes import numbered
from ams_adapters.robustbench import evaluate_corruptions
from ams_adapters.robustbench.protocols import SEVERITIES
from ams_adapters.robustbench.sources import is_zoo_name, load_source
from ams_addon.contract.errors import unknown
from ams_bench.devices import start_device
from ams_bench.evaluating.foreign import ForeignOptions
from ams_bench.evaluating.request import EvaluationRequest
from ams_bench.evaluating.targets import DEFAULT_DATASET
from ams_bench.output.tables import Cell, Table
from ams_bench.runs.folder import Run
from ams_bench.runs.lineage import open_weights

SIGNATURE = ("corruption", "severity 1")
_CLASSES_AND_SIDE = {"cifar10": (10, 32), "cifar100": (100, 32), "imagenet": (1000, 224)}


def corruption_table(target: Path, folder: Path, request: EvaluationRequest, foreign: ForeignOptions) -> Table:
    """Percentages by corruption and severity, with their means."""
    accuracy = evaluate_corruptions(_open_model(target, request, foreign), folder, request.images)
    accuracy["all"] = [fmean(severity) for severity in zip(*accuracy.values(), strict=True)]
    rows: list[list[Cell]] = [
        [name, *(100 * share for share in (*shares, fmean(shares)))] for name, shares in accuracy.items()
    ]
    return Table(["corruption", *(f"severity {level + 1}" for level in range(SEVERITIES)), "mean"], rows, SIGNATURE)


def _open_model(target: Path, request: EvaluationRequest, foreign: ForeignOptions) -> nn.Module:
    dataset = request.data.dataset or DEFAULT_DATASET
    if dataset not in _CLASSES_AND_SIDE:
        raise unknown("corruption data set", dataset, _CLASSES_AND_SIDE)
    if is_zoo_name(target):
        return load_source(target, "corruptions", dataset)
    if target.is_dir():
        weights = Run.open(target).weights((request.checkpoints or ["best"])[0])
    else:
        classes, side = _CLASSES_AND_SIDE[dataset]
        weights = open_weights(target)[0] or foreign.open(target, numbered(classes), (3, side, side))
    weights.check_classifies(target)
    return weights.build().to(start_device())
