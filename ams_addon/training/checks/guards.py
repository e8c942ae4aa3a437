"""The reasons to stop a run: a model or data that break the contract, a loss that diverges, or a signal."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import torch
from torch import Tensor, nn

from ams_addon.attacks import ThreatModel
from ams_addon.contract.errors import UserError, first_line
from ams_addon.contract.labels import class_indices
from ams_addon.contract.logits import check_not_probabilities
from ams_addon.data.batch import Batch
from ams_addon.isolation import eval_mode
from ams_addon.runtime import ranks
from ams_addon.runtime.engine import Engine

STEPS_BETWEEN_CHECKS = 50  # looking at a value makes the host wait for the device


class Stopped(KeyboardInterrupt):
    """Training was asked to stop, and did. The last checkpoint is whole."""


def count_classes(model: nn.Module, x: Tensor) -> int:
    """The width of the model's output, once it is known to take `x` and to return logits."""
    with torch.no_grad(), eval_mode(model):
        try:
            logits = Engine(model)(x[:2])
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise UserError(f"The model cannot take inputs shaped {tuple(x.shape)}. {first_line(error)}") from error
    if logits.ndim != 2 or logits.shape[1] < 2:
        raise UserError(f"Training needs a logit for each class, [batch, classes], not {tuple(logits.shape)}.")
    check_not_probabilities(logits)
    return logits.shape[1]


def check_samples(x: Tensor, y: Tensor | None, threat: ThreatModel | None, classes: int) -> None:
    """Refuse inputs outside the threat model's bounds, and labels that the model has no logit for."""
    if threat is not None:
        threat.check_inputs(x)
    if y is not None:
        class_indices(y, classes)


class Guard:
    """Watches a run's steps. On a GPU it reads values only now and then, and at the same steps on every rank."""

    def __init__(self, threat: ThreatModel | None, classes: int, device: torch.device) -> None:
        self._threat = threat
        self._classes = classes
        self._stop = threading.Event()
        self._left_bounds = torch.zeros((), dtype=torch.bool, device=device)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Turn SIGINT and SIGTERM into a request that `check` honours. A second Ctrl-C interrupts at once.

        A SIGTERM that someone else handles is left to them: a cluster's launcher outlives it, to requeue the job.
        """

        def request_stop(number: int, frame: FrameType | None) -> None:
            if self._stop.is_set() and number == signal.SIGINT:
                raise KeyboardInterrupt
            self._stop.set()

        self._stop.clear()
        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT] if in_main_thread else []
        if in_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            numbers.append(signal.SIGTERM)
        previous = {number: signal.signal(number, request_stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def before_step(self, batch: Batch, position: int, loss: Tensor, progress: str) -> None:
        """Look at the batch, and at the epoch's `loss` so far. `progress` says where the run is, for a message."""
        due = position % STEPS_BETWEEN_CHECKS == 0
        if due or batch.x.is_cpu:
            check_samples(batch.x, batch.y, self._threat, self._classes)
        elif self._threat is not None:
            self._left_bounds |= ~self._threat.within_bounds(batch.x).all()
        if due or (self._stop.is_set() and ranks.world_size() == 1):
            self.check(loss, progress, stop=self._stop.is_set())

    def check(self, loss: Tensor, progress: str, *, stop: bool = False) -> None:
        """Raise, on every rank, if on any of them `loss` is not finite, inputs left the bounds, or `stop` is set."""
        flags = torch.stack([~loss.isfinite(), self._left_bounds, torch.full_like(self._left_bounds, stop)])
        diverged, left_bounds, stopping = ranks.total(flags.int()).tolist()
        if left_bounds:
            raise UserError(f"Some inputs are NaN or outside the threat model's bounds in {progress}")
        if diverged:
            raise FloatingPointError(f"The loss is not finite in {progress} Try a lower rate.")
        if stopping:
            raise Stopped(f"Stopped in {progress}")
