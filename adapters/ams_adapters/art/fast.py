"""`fast=True`: our PGD in place of ART's, and the training passes in the precision that the hardware favours."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from art.attacks.evasion import ProjectedGradientDescent, ProjectedGradientDescentPyTorch
from art.utils import check_and_transform_label_format
from torch import Tensor, nn

from ams_adapters.art.hosts import Host
from ams_adapters.art.tap import patched
from ams_addon.attacks import PGD, ThreatModel
from ams_addon.training import Acceleration, Batch
from ams_addon.training.engine import Engine
from ams_addon.training.graph import CudaRecorder, Replayed

logger = logging.getLogger("ams")


def uncovered(attack: Any, classifier: Any) -> str | None:
    """The setting, if any, that our PGD does not reproduce."""
    if type(attack) not in (ProjectedGradientDescent, ProjectedGradientDescentPyTorch):
        return type(attack).__name__
    pgd, clip_values = getattr(attack, "_attack", attack), classifier.clip_values
    settings = {
        "an attack on another classifier": pgd.estimator is not classifier,
        f"norm={pgd.norm}": pgd.norm not in (math.inf, "inf", 2),
        "targeted attacks": pgd.targeted,
        "momentum (decay)": pgd.decay,
        "restarts (num_random_init > 1)": pgd.num_random_init > 1,
        "random_eps": pgd.random_eps,
        "an array for eps": np.ndim(pgd.eps) or np.ndim(pgd.eps_step),
        "a summary writer": pgd.summary_writer is not None,
        "arrays for clip_values": clip_values is not None and np.size(clip_values) > 2,
        "NumPy preprocessing": not classifier.all_framework_preprocessing,
    }
    return next((name for name, present in settings.items() if present), None)


class FastPath:
    """Set up on the first batch, since the start-up check needs one."""

    def __init__(self, host: Host, model: nn.Module) -> None:
        self.host, self.classifier, self.model = host, host.trainer.classifier, model
        self.planned_steps = self.batch_size = 0
        self._acceleration: Acceleration | None = None
        self._engines: dict[nn.Module, Engine] = {}
        self._replayed: Replayed[Tensor] | None = None
        self._announced: set[str] = set()

    def run(self, model: nn.Module, x: Tensor) -> Tensor:
        return self._engine(model, x)(x)

    def teach(self, teacher: nn.Module, x: Tensor) -> Tensor:
        return self._engine(self.model, x).run(teacher, x)

    @contextmanager
    def replacing_attacks(self) -> Iterator[None]:
        if self.host.is_fbf:
            self._announce("FBF's inline attack")
        with ExitStack() as stack:
            for attack in {id(attack): attack for attack in self.host.attacks}.values():
                stack.enter_context(patched(attack, "generate", partial(self._generate, attack, attack.generate)))
            yield

    def _engine(self, model: nn.Module, x: Tensor) -> Engine:
        if self._acceleration is None:
            self._acceleration = Acceleration.for_hardware(x.device, self.planned_steps).checked(self.model, x)
            self.batch_size = len(x)
            if self._acceleration.graph:
                self._replayed = Replayed(self._craft, CudaRecorder())
        if model not in self._engines:
            self._engines[model] = self._acceleration.engine(model, len(x))
        return self._engines[model]

    def _generate(
        self, attack: Any, stock: Callable[..., np.ndarray], x: np.ndarray, y: Any = None, **more: Any
    ) -> Any:
        if reason := "masks" if more or y is None else uncovered(attack, self.classifier):
            self._announce(reason)
            return stock(x, y=y, **more)
        classifier, pgd = self.classifier, getattr(attack, "_attack", attack)
        low, high = (-math.inf, math.inf) if classifier.clip_values is None else classifier.clip_values
        threat = ThreatModel("L2" if pgd.norm == 2 else "Linf", float(pgd.eps), (float(low), float(high)))
        # Read on every call, because OAAT changes them as it goes.
        self._pgd = PGD(threat, pgd.max_iter, float(pgd.eps_step), "uniform" if pgd.num_random_init else "clean")
        labels = classifier.reduce_labels(check_and_transform_label_format(y, nb_classes=classifier.nb_classes))
        batch = Batch(torch.from_numpy(x.astype(np.float32)), torch.from_numpy(labels)).map(
            lambda tensor: tensor.to(classifier.device)
        )
        if not self._engines:
            self._engine(self.model, self._preprocess(batch.x))
        if self._replayed and len(x) == self.batch_size:
            return self._replayed(batch, self._pgd).contiguous().cpu().numpy()
        return self._craft(batch).contiguous().cpu().numpy()

    def _craft(self, batch: Batch) -> Tensor:
        with self._engines[self.model].frozen() as frozen:
            return self._pgd.maximise(lambda x: self.classifier.loss(frozen(self._preprocess(x)), batch.y), batch.x)

    def _preprocess(self, x: Tensor) -> Tensor:
        return self.classifier._apply_preprocessing(x, None, fit=False, no_grad=False)[0]

    def _announce(self, reason: str) -> None:
        if reason not in self._announced:
            self._announced.add(reason)
            logger.warning("fast=True does not cover %s, so ART's own attack runs.", reason)
