"""Evaluates a run's checkpoints, and stores the results in its folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from ams_adapters.robustbench import evaluate, radius_curve, steps_curve
from ams_adapters.robustbench.suite import check_name
from ams_adapters.suggest import unknown
from ams_adapters.weights import load_model
from ams_addon.attacks.threat import parse_norm
from ams_addon.training import ranks
from ams_bench.data import Dataset, load_dataset
from ams_bench.devices import start_device
from ams_bench.leaderboard import CIFAR10_TEST_FINGERPRINT
from ams_bench.progress import progress
from ams_bench.results import StoredResult, file_digest
from ams_bench.runs import Run

_CURVE_IMAGES, _CURVE_RADII, _CURVE_STEPS = 500, (0, 0.25, 0.5, 1, 1.5, 2, 4), (1, 2, 5, 10, 20, 50, 100)


@dataclass(frozen=True)
class Protocol:
    """How to evaluate. For a run, what is left as None comes from its configuration."""

    attacks: Sequence[str] = ("pgd20", "cw20", "autoattack")
    checkpoints: Sequence[str] = ("best", "final")
    images: int | None = None
    norm: str | None = None
    eps: float | str | None = None
    data: Path | None = None
    surrogate: Path | None = None
    curves: bool = False
    seed: int = 0
    batch_size: int | None = None

    def __post_init__(self) -> None:
        for name in self.attacks:
            check_name(name)
        for name in set(self.checkpoints) - {"best", "final"}:
            raise unknown("checkpoint", name, ("best", "final"))


def evaluate_run(run: Run, protocol: Protocol, dataset: Dataset | None = None) -> list[StoredResult]:
    config, device = run.config, start_device()
    paths = {checkpoint: run.weights(checkpoint) for checkpoint in protocol.checkpoints}
    models = {checkpoint: load_model(path).to(device) for checkpoint, path in paths.items()}
    dataset = dataset or load_dataset(config.dataset, protocol.data or config.data, config.image_size)
    if dataset.classes != (trained := run.record["classes"]) and not _numbered(dataset.classes, trained):
        raise ValueError(f"{run.name} was trained on other classes than these data have: {', '.join(trained[:5])}, ...")
    if (size := max(dataset.image_shape[1:])) != (expected := run.record["network"]["image_size"]):
        raise ValueError(f"{run.name} was trained on images of {expected} pixels, and these have {size}.")
    norm = parse_norm(protocol.norm or config.norm)
    eps = config.eps if protocol.eps is None and norm == config.norm else protocol.eps
    results = []
    for checkpoint, model in models.items():
        test_set, cache = dataset.test_set(protocol.images), run.folder / "evaluations" / "chunks"
        result = measure(
            f"{run.name} ({checkpoint})", model, test_set, whole_test_set(dataset, test_set), norm, eps, protocol, cache
        )
        result.checkpoint, result.weights = checkpoint, file_digest(paths[checkpoint])
        if ranks.rank() == 0:
            result.add_to(run)
        results.append(result)
    return results


def _numbered(*class_lists: list[str]) -> bool:
    """A file without class names still fits a run of as many classes."""
    return len({len(names) for names in class_lists}) == 1 and any(names[0] == "0" for names in class_lists)


def whole_test_set(dataset: Dataset, test_set: tuple[Tensor, Tensor]) -> str | None:
    return dataset.name if dataset.test is not None and len(test_set[1]) == len(dataset.test) else None


def measure(
    title: str,
    model: nn.Module,
    test_set: tuple[Tensor, Tensor],
    whole: str | None,
    norm: str,
    eps: float | str | None,
    protocol: Protocol,
    cache: Path,
) -> StoredResult:
    attacks = list(protocol.attacks)
    if protocol.surrogate and not any(name.startswith("transfer-") for name in attacks):
        attacks += ["transfer-pgd20", "transfer-cw20"]
    with progress(title) as update:
        options: dict[str, Any] = {
            "seed": protocol.seed,
            "batch_size": protocol.batch_size,
            "resume_from": cache,
            "on_progress": lambda attack, done, total: update(done, total, attack),
        }
        evaluation = evaluate(model, test_set, norm, eps, attacks, surrogate=protocol.surrogate, **options)
        whole = "cifar10" if evaluation.fingerprint == CIFAR10_TEST_FINGERPRINT else whole
        result = StoredResult("given", "", whole, evaluation)
        if protocol.curves:
            rows = np.unique(np.linspace(0, evaluation.images - 1, _CURVE_IMAGES).astype(int))
            sample, radii = (test_set[0][rows], test_set[1][rows]), [k * evaluation.eps for k in _CURVE_RADII]
            curves: dict[str, dict[Any, float]] = {
                "radius": radius_curve(model, sample, norm, [r for r in radii if norm == "L2" or r < 0.5], **options),
                "steps": steps_curve(model, sample, norm, evaluation.eps, _CURVE_STEPS, **options),
            }
            result.curves = {name: [list(point) for point in curve.items()] for name, curve in curves.items()}
    return result
