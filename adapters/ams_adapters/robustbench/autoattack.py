"""AutoAttack, through pyautoattack."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ams_adapters.extras import needs_extra
from ams_adapters.robustbench.subject import Subject
from ams_addon.attacks import ThreatModel

with needs_extra("eval"):
    import pyautoattack
    import pyautoattack.square

_STANDARD_CLASSES = 10
_PASSES = 10_000  # for a batch that survives, counting a gradient as two


def _suite(classes: int) -> list[str]:
    """DLR needs three classes, and its targeted form four."""
    return ["apgd-ce", *(["apgd-t"] if classes > 3 else ["apgd-dlr"] if classes == 3 else []), "fab-t", "square"]


def describe(classes: int) -> tuple[str, str]:
    if classes >= _STANDARD_CLASSES:
        return "autoattack", f"standard AutoAttack: {', '.join(_suite(classes))}"
    return "autoattack-adapted", f"not standard: {', '.join(_suite(classes))} with {classes - 1} target(s)"


def run(
    subject: Subject, threat: ThreatModel, x: Tensor, y: Tensor, seed: int, tick: Callable[[float], None]
) -> Tensor:
    """`tick` hears the rough share of the work done: one call can take an hour on a CPU."""
    passes = 0

    def model(images: Tensor) -> Tensor:
        nonlocal passes
        passes += 2 if images.requires_grad else 1
        tick(min(passes / _PASSES, 0.99))
        return subject.exact(images)

    suite = pyautoattack.AutoAttack(model, norm=threat.norm, eps=threat.eps, seed=seed, device=x.device)
    if subject.classes < _STANDARD_CLASSES:
        suite.attacks_to_run = _suite(subject.classes)
        suite.apgd_targeted.n_target_classes = suite.fab.n_target_classes = subject.classes - 1
    tracer = sys.gettrace()
    try:
        return suite.run_standard_evaluation(x, y, batch_size=subject.batch_size)[0]
    finally:
        sys.settrace(tracer)  # its check for dynamic defences unhooks debuggers and coverage


@torch.no_grad()
def square(subject: Subject, threat: ThreatModel, x: Tensor, y: Tensor, queries: int) -> Tensor:
    options = {"norm": threat.norm, "eps": threat.eps, "seed": 0, "device": x.device}
    return pyautoattack.square.SquareAttack(subject.exact, n_queries=queries, **options).perturb(x, y)


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(f"AutoAttack: {record.getMessage()}")


@contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """The library's own checks only log what they find."""
    logger, collector = logging.getLogger("auto-attack"), _Collector()
    logger.addHandler(collector)
    try:
        yield collector.messages
    finally:
        logger.removeHandler(collector)
