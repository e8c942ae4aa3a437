"""`ams eval`: works out what was named (a run, a weights file or a zoo model), and tabulates its scores."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from torch import nn

from ams_adapters.networks import ModelSpec
from ams_adapters.robustbench import evaluate_corruptions, imagenet_test_set
from ams_adapters.robustbench.subject import is_zoo_name, load_source
from ams_adapters.suggest import unknown
from ams_adapters.weights import load_model, read_weights
from ams_addon.attacks.threat import parse_norm
from ams_bench.data import load_dataset
from ams_bench.data.cache import cache_folder
from ams_bench.devices import start_device
from ams_bench.evaluating import Protocol, evaluate_run, measure, whole_test_set
from ams_bench.leaderboard import STANDARD_RADII
from ams_bench.report.summary import accuracy_table
from ams_bench.results import StoredResult
from ams_bench.runs import Run
from ams_bench.tables import Cell, Table

NORMALISATIONS = {
    "none": ((0.0,), (1.0,)),
    "half": ((0.5,), (0.5,)),
    "cifar10": ((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    "cifar100": ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    "tinyimagenet": ((0.4802, 0.4481, 0.3975), (0.2302, 0.2265, 0.2262)),
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}
_CORRUPTION_SHAPES = {"cifar10": (10, 32, 3), "cifar100": (100, 32, 3), "imagenet": (1000, 224, 3)}


@dataclass(frozen=True)
class Foreign:
    """What a run knows about itself, and other people's models need to be told."""

    dataset: str = "cifar10"
    model: str | None = None
    normalise: str | None = None
    preprocessing: str = "Res256Crop224"

    def check(self, target: Path) -> ModelSpec | None:
        """Fails before any data load. Returns the network that a file of ours names."""
        if is_zoo_name(target):
            return None
        if not target.exists():
            raise FileNotFoundError(f"There is no run or weights file at {target}.")
        if (spec := read_weights(target)[1]) is None and (self.model is None or self.normalise is None):
            raise ValueError(
                f"{target} does not say which network it is for, or what input that expects. "
                f"Give --model, and --normalise ({', '.join(NORMALISATIONS)})."
            )
        if self.normalise is not None and self.normalise not in NORMALISATIONS:
            raise unknown("normalisation", self.normalise, NORMALISATIONS)
        return spec

    def load(self, target: Path, threat: str, classes: int, size: int, channels: int) -> nn.Module:
        if is_zoo_name(target):
            return load_source(target, threat, self.dataset)
        spec = None
        if self.model is not None and self.normalise is not None:
            spec = ModelSpec(self.model, classes, size, channels, *NORMALISATIONS[self.normalise])
        return load_model(target, spec).to(start_device())


def score(target: Path, protocol: Protocol, foreign: Foreign) -> list[Table]:
    """The table of accuracies, then one for each curve."""
    note = ""
    if target.is_dir():
        run = Run.open(target)
        name, results = run.name, evaluate_run(run, protocol)
        note = "selected on test" if run.config.select == "test" else ""
    else:
        name, results = target.name, [_score_file(target, protocol, foreign)]
    tables = [accuracy_table([(name, results, note)])]
    for kind in results[0].curves:
        columns = zip(*(result.curves[kind] for result in results), strict=True)
        rows: list[list[Cell]] = [[f"{points[0][0]:.4g}", *(100 * share for _, share in points)] for points in columns]
        tables.append(Table([kind, *(result.checkpoint for result in results)], rows))
    return tables


def score_corruptions(target: Path, folder: Path, protocol: Protocol, foreign: Foreign) -> Table:
    if target.is_dir():
        target = Run.open(target).weights(protocol.checkpoints[0])
    foreign.check(target)
    if foreign.dataset not in _CORRUPTION_SHAPES:
        raise unknown("corruption data set", foreign.dataset, _CORRUPTION_SHAPES)
    model = foreign.load(target, "corruptions", *_CORRUPTION_SHAPES[foreign.dataset])
    accuracy = evaluate_corruptions(model, folder, protocol.images)
    accuracy["all"] = [fmean(severity) for severity in zip(*accuracy.values(), strict=True)]
    rows: list[list[Cell]] = [[name, *(100 * v for v in (*shares, fmean(shares)))] for name, shares in accuracy.items()]
    return Table(["corruption", *(f"severity {level}" for level in range(1, 6)), "mean"], rows)


def _score_file(target: Path, protocol: Protocol, foreign: Foreign) -> StoredResult:
    start_device()
    norm, spec = parse_norm(protocol.norm or "Linf"), foreign.check(target)
    if foreign.dataset == "imagenet":
        if protocol.data is None:
            raise ValueError("ImageNet cannot be downloaded. Pass the folder that holds val/ with --data.")
        test_set, classes = imagenet_test_set(protocol.data / "val", protocol.images, foreign.preprocessing), 1000
        whole = "imagenet" if protocol.images is None else None
    else:
        dataset = load_dataset(foreign.dataset, protocol.data)
        if spec is not None and max(dataset.image_shape[1:]) != spec.image_size:
            dataset = load_dataset(foreign.dataset, protocol.data, spec.image_size)
        test_set, classes = dataset.test_set(protocol.images), len(dataset.classes)
        whole = whole_test_set(dataset, test_set)
    _, channels, size, _ = test_set[0].shape
    model = foreign.load(target, norm, classes, size, channels)
    eps = STANDARD_RADII.get((foreign.dataset, norm)) if protocol.eps is None else protocol.eps
    return measure(target.name, model, test_set, whole, norm, eps, protocol, cache_folder("evaluations"))
