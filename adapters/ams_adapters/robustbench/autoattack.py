"""AutoAttack, through pyautoattack. Each of its four attacks runs on all that the earlier ones left standing."""

import logging
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor
from torch.nn import functional as F

from ams_adapters.extras import needs_extra
from ams_addon.attacks import ThreatModel
from ams_addon.attacks.threat import UNIT_BOUNDS
from ams_addon.evaluation.evaluator import Attack, Chunk, Evaluator
from ams_addon.evaluation.result import is_class_count_notice

with needs_extra("eval"):
    import pyautoattack

_STANDARD_CLASSES = 10
_MODEL_CALLS = {"apgd-ce": 100, "apgd-dlr": 100, "apgd-t": 900, "fab-t": 1800, "square": 5000}  # for a surviving batch
_SQUARE_TOLERANCE = 0.002  # of the test set; AutoAttack's own threshold
_SMALLEST_CANVAS = 8


def autoattack(classes: int, input_shape: tuple[int, ...]) -> Attack:
    """The standard suite, or below ten classes the nearest thing to it."""
    stages = ["apgd-ce", "apgd-t", "fab-t", "square"]
    if classes == 3:  # the DLR loss needs three classes, and its targeted form four
        stages[1] = "apgd-dlr"
    elif classes == 2:
        del stages[1]
    note = "" if _suits_square(input_shape) else "; Square sees the inputs on a square canvas"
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
    view = _UnitView(evaluator.threat, chunk.x, on_canvas=stage == "square" and not _suits_square(chunk.x.shape[1:]))
    expected_calls = _MODEL_CALLS[stage] * math.ceil(len(chunk.x) / model.batch_size)
    calls = 0

    def logits(points: Tensor) -> Tensor:
        nonlocal calls
        calls += 1
        chunk.report_progress(min(calls / expected_calls, 0.99))  # one chunk can take an hour on a CPU
        return model.exact(view.decode(points))

    suite = pyautoattack.AutoAttack(
        logits, norm=evaluator.threat.norm, eps=view.eps, seed=chunk.seed, device=model.device
    )
    suite.attacks_to_run = [stage]
    targets = min(model.classes, _STANDARD_CLASSES) - 1
    suite.apgd_targeted.n_target_classes = targets
    suite.fab.n_target_classes = targets
    with _library_contained(chunk.findings):
        found, _ = suite.run_standard_evaluation(view.encode(chunk.x), chunk.y, batch_size=model.batch_size)
    return view.decode(found)


def _suits_square(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[1] == shape[2] >= _SMALLEST_CANVAS


class _UnitView:
    """The inputs as AutoAttack takes them: in [0, 1] and, `on_canvas`, as square images."""

    def __init__(self, threat: ThreatModel, x: Tensor, *, on_canvas: bool) -> None:
        self._shape = x.shape[1:]
        self._on_canvas = on_canvas
        self._rescaled = threat.bounds != UNIT_BOUNDS
        # Where there is no bound, one lies so far out that the attack never feels it.
        low, high = threat.bounds
        self._low = low if math.isfinite(low) else x.min().item() - 2 * threat.eps
        self._span = (high if math.isfinite(high) else x.max().item() + 2 * threat.eps) - self._low
        self.eps = threat.eps / self._span

    def encode(self, x: Tensor) -> Tensor:
        unit = ((x - self._low) / self._span).contiguous()
        if not self._on_canvas:
            return unit if len(self._shape) == 3 else unit.view(len(x), 1, 1, -1)  # it takes three axes for one image
        if len(self._shape) == 3:
            _, height, width = self._shape
            side = max(height, width, _SMALLEST_CANVAS)
            return F.pad(unit, (0, side - width, 0, side - height), value=0.5)
        side = max(math.isqrt(self._shape.numel() - 1) + 1, _SMALLEST_CANVAS)
        return F.pad(unit.flatten(1), (0, side**2 - self._shape.numel()), value=0.5).view(-1, 1, side, side)

    def decode(self, points: Tensor) -> Tensor:
        if self._on_canvas and len(self._shape) == 3:
            points = points[:, :, : self._shape[1], : self._shape[2]].contiguous()
        elif len(self._shape) != 3:
            points = points.flatten(1)[:, : self._shape.numel()].reshape(-1, *self._shape)
        return points * self._span + self._low if self._rescaled else points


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
