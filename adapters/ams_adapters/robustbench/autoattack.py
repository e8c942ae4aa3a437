"""AutoAttack, through pyautoattack. Each of its four attacks runs on all that the earlier ones left standing."""

import logging
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from unittest.mock import patch

from torch import Tensor

from ams_adapters.extras import needs_extra
from ams_adapters.robustbench.views import suits_square, view_for
from ams_addon.attacks.hyperplane import move_to_hyperplane
from ams_addon.evaluation.evaluator import Attack, Chunk, Evaluator
from ams_addon.evaluation.result import is_class_count_notice

with needs_extra("eval"):
    import pyautoattack

_STANDARD_CLASSES = 10
_PASSES = {"apgd-ce": 100, "apgd-dlr": 100, "apgd-t": 900, "fab-t": 1800, "square": 5000}  # for a surviving image
_SQUARE_TOLERANCE = 0.002  # of the test set; AutoAttack's own threshold


def autoattack(classes: int, input_shape: tuple[int, ...]) -> Attack:
    """The standard suite, or below ten classes the nearest thing to it."""
    stages = ["apgd-ce", "apgd-t", "fab-t", "square"]
    if classes == 3:  # the DLR loss needs three classes, and its targeted form four
        stages[1] = "apgd-dlr"
    elif classes == 2:
        del stages[1]
    note = "" if suits_square(input_shape) else "; Square sees the inputs on a square canvas"
    run = partial(_run_stages, stages)
    if classes >= _STANDARD_CLASSES:
        return Attack("autoattack", f"standard AutoAttack: {', '.join(stages)}{note}", run)
    return Attack("autoattack-adapted", f"not standard: {', '.join(stages)} with {classes - 1} target(s){note}", run)


def _run_stages(stages: list[str], evaluator: Evaluator, rows: Tensor) -> Tensor:
    for stage in stages:
        before = len(rows)
        rows = evaluator.survivors(f"autoattack {stage}", partial(_search, stage, evaluator), rows)
    broken_by_square = before - len(rows)
    if broken_by_square > max(1, _SQUARE_TOLERANCE * evaluator.result.images):
        evaluator.result.findings.append(
            f"AutoAttack: Square, which uses no gradient, broke {broken_by_square} images that withstood the rest."
        )
    return rows


def _search(stage: str, evaluator: Evaluator, chunk: Chunk) -> Tensor:
    model = evaluator.model
    view = view_for(evaluator.threat, chunk.x, square=stage == "square")
    logits = chunk.reporting(lambda points: model.exact(view.decode(points)), _PASSES[stage])
    suite = pyautoattack.AutoAttack(
        logits, norm=evaluator.threat.norm, eps=view.eps, seed=chunk.seed, device=model.device
    )
    suite.attacks_to_run = [stage]
    targets = min(model.classes, _STANDARD_CLASSES) - 1
    suite.apgd_targeted.n_target_classes = targets
    suite.fab.n_target_classes = targets
    with _library_contained(chunk.findings), _projections_without_sorting():
        found, _ = suite.run_standard_evaluation(view.points, chunk.y, batch_size=model.batch_size)
    return view.decode(found)


def _projections_without_sorting() -> AbstractContextManager[object]:
    """The same projections as FAB's own, which take longer than a small network's passes."""
    return patch.multiple(
        "pyautoattack.fab_base",
        projection_linf=partial(move_to_hyperplane, norm="Linf"),
        projection_l2=partial(move_to_hyperplane, norm="L2"),
    )


class _FindingsHandler(logging.Handler):
    def __init__(self, findings: list[str]) -> None:
        super().__init__(logging.WARNING)
        self._findings = findings

    def emit(self, record: logging.LogRecord) -> None:
        if not is_class_count_notice(record.getMessage()):
            self._findings.append(f"AutoAttack: {record.getMessage()}")


@contextmanager
def _library_contained(findings: list[str]) -> Iterator[None]:
    """Its checks only log what they find, and one of them unhooks debuggers and coverage."""
    logger = logging.getLogger("auto-attack")
    handler = _FindingsHandler(findings)
    tracer = sys.gettrace()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        sys.settrace(tracer)
