"""Attacks one model on one set of images, with a progress bar."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from ams_adapters.robustbench import evaluate, radius_curve, steps_curve
from ams_adapters.robustbench.leaderboard import CIFAR10_TEST_FINGERPRINT
from ams_adapters.robustbench.sources import ModelSource
from ams_addon.attacks import ThreatModel
from ams_addon.evaluation.model import PreparedModel
from ams_bench.evaluating.request import EvaluationRequest
from ams_bench.output.progress import ProgressBar
from ams_bench.runs.results import Result
from ams_bench.runs.sources import LabelledImages

_CURVE_IMAGES = 500
_CURVE_RADII = (0, 0.25, 0.5, 1, 1.5, 2, 4)  # times the evaluation's
_CURVE_STEPS = (1, 2, 5, 10, 20, 50, 100)


def measure(
    title: str,
    model: nn.Module,
    images: LabelledImages,
    threat: ThreatModel,
    request: EvaluationRequest,
    *,
    surrogate: ModelSource | None,
    chunks: Path,
) -> Result:
    """The model's result, as that of no run. Finished chunks are kept in the folder `chunks`."""
    x, y = images.pool.read()
    with ProgressBar(title) as bar, PreparedModel(model, x, batch_size=request.batch_size) as prepared:
        options: dict[str, Any] = {
            "bounds": threat.bounds,
            "seed": request.seed,
            "batch_size": request.batch_size,
            "resume_from": chunks,
            "on_progress": lambda attack, done, total: bar.update(done, total, attack),
        }
        evaluation = evaluate(
            prepared, (x, y), threat.norm, threat.eps, request.all_attacks, surrogate=surrogate, **options
        )
        published = "cifar10" if evaluation.fingerprint == CIFAR10_TEST_FINGERPRINT else images.published
        result = Result("given", "", published, evaluation)
        if request.curves:
            rows = np.unique(np.linspace(0, len(y) - 1, _CURVE_IMAGES).astype(int)).tolist()
            sample = (x[rows], y[rows])
            low, high = threat.bounds
            radii = [factor * threat.eps for factor in _CURVE_RADII]
            radii = [radius for radius in radii if threat.norm == "L2" or radius < (high - low) / 2]
            curves: dict[str, dict[Any, float]] = {
                "radius": radius_curve(prepared, sample, threat.norm, radii, **options),
                "steps": steps_curve(prepared, sample, threat.norm, threat.eps, _CURVE_STEPS, **options),
            }
            result.curves = {kind: [list(point) for point in curve.items()] for kind, curve in curves.items()}
    return result
