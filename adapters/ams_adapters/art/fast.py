"""`fast=True`: our PGD in place of ART's, and the training passes in the precision that the hardware favours."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from art.attacks.evasion import ProjectedGradientDescent, ProjectedGradientDescentPyTorch
from art.preprocessing.standardisation_mean_std import StandardisationMeanStdPyTorch
from art.preprocessing.standardisation_mean_std.utils import broadcastable_mean_std
from art.utils import check_and_transform_label_format
from torch import Tensor, nn

from ams_adapters.art.hosts import Host
from ams_adapters.art.tap import patched
from ams_addon.attacks import PGD, ThreatModel
from ams_addon.attacks.attacker import Attacker
from ams_addon.contract.logits import Classifier
from ams_addon.runtime.engine import Engine

logger = logging.getLogger("ams")


class FastPath:
    """Runs ART's models and attacks on our engines. It is set up on the first batch, which its check needs."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._classifier = host.trainer.classifier
        self._model = self._classifier.model
        self._planned_steps = 0
        self._attacker: Attacker | None = None
        self._engines: dict[nn.Module, Engine] = {}
        self._standardisation: dict[Any, tuple[Tensor, Tensor]] = {}
        self._announced: set[str] = set()

    def run(self, model: nn.Module, x: Tensor) -> Tensor:
        """A training pass of the classifier's model, or of AWP's proxy."""
        if model not in self._engines:
            acceleration = replace(self._attacker_for(x).acceleration, fp16=False)  # ART's loop does not scale its loss
            self._engines[model] = acceleration.engine(model, len(x))
        return self._engines[model](x)

    def run_teacher(self, teacher: nn.Module, x: Tensor) -> Tensor:
        """A teacher's pass."""
        return self._attacker_for(x).engine.run(teacher, x)

    @contextmanager
    def replacing_attacks(self, planned_steps: int) -> Iterator[None]:
        """A block, of about `planned_steps` steps, in which the trainer's attacks are ours wherever we cover them."""
        self._planned_steps = planned_steps
        if self._host.is_fbf:
            self._announce("FBF's inline attack")
        with ExitStack() as stack:
            for attack in {id(attack): attack for attack in self._host.attacks}.values():
                stack.enter_context(patched(attack, "generate", partial(self._generate, attack, attack.generate)))
            yield

    def _attacker_for(self, x: Tensor) -> Attacker:
        if self._attacker is None:
            self._attacker = Attacker.for_hardware(self._model, x, self._planned_steps)
        return self._attacker

    def _generate(
        self, attack: Any, stock: Callable[..., np.ndarray], x: np.ndarray, y: Any = None, **more: Any
    ) -> np.ndarray:
        classifier = self._classifier
        reason = "masks or missing labels" if more or y is None else _uncovered_setting(attack, classifier)
        if reason is not None:
            self._announce(reason)
            return stock(x, y=y, **more)

        pgd = _as_our_pgd(attack, classifier)  # on every call, because OAAT changes it as it goes
        one_hot = check_and_transform_label_format(y, nb_classes=classifier.nb_classes)
        inputs = torch.from_numpy(x.astype(np.float32)).to(classifier.device)
        labels = torch.from_numpy(classifier.reduce_labels(one_hot)).to(classifier.device)
        attacker = self._attacker or self._attacker_for(self._preprocess(inputs))
        signature = (pgd, *self._standardisers())
        return attacker(partial(self._craft, pgd), inputs, labels, signature).contiguous().cpu().numpy()

    def _craft(self, pgd: PGD, model: Classifier, x: Tensor, y: Tensor) -> Tensor:
        return pgd.maximise(lambda point: self._classifier.loss(model(self._preprocess(point)), y), x, check=False)

    def _preprocess(self, x: Tensor) -> Tensor:
        """As ART does, but that copies the mean and the deviation to the device each time, which rules out a graph."""
        for operation in self._standardisers():
            if operation not in self._standardisation:
                constants = broadcastable_mean_std(x, operation.mean, operation.std)
                mean, std = (torch.tensor(each, dtype=torch.float32, device=x.device) for each in constants)
                self._standardisation[operation] = (mean, std)
            mean, std = self._standardisation[operation]
            x = (x - mean) / std
        return x

    def _standardisers(self) -> list[Any]:
        """Where our attack runs, they are all the preprocessing that there is."""
        return [operation for operation in self._classifier.preprocessing_operations if operation.apply_predict]

    def _announce(self, reason: str) -> None:
        if reason not in self._announced:
            self._announced.add(reason)
            logger.warning("fast=True does not cover %s, so ART's own attack runs.", reason)


def _as_our_pgd(attack: Any, classifier: Any) -> PGD:
    theirs = getattr(attack, "_attack", attack)
    clip_values = classifier.clip_values
    bounds = None if clip_values is None else (float(np.min(clip_values)), float(np.max(clip_values)))
    return PGD(
        ThreatModel("L2" if theirs.norm == 2 else "Linf", float(theirs.eps), bounds),
        steps=theirs.max_iter,
        step_size=float(theirs.eps_step),
        start="uniform" if theirs.num_random_init else "clean",
        allow_short=True,  # it must craft what ART's would
    )


def _uncovered_setting(attack: Any, classifier: Any) -> str | None:
    """The setting, if any, that our PGD does not reproduce."""
    if type(attack) not in (ProjectedGradientDescent, ProjectedGradientDescentPyTorch):
        return type(attack).__name__
    theirs = getattr(attack, "_attack", attack)
    clip_values = classifier.clip_values
    # A defence may change the labels or the batch, or bring its own estimate of the gradient.
    defences = [
        operation
        for operation in classifier.preprocessing_operations
        if operation.apply_predict and not isinstance(operation, StandardisationMeanStdPyTorch)
    ]
    present = {
        "an attack on another classifier": theirs.estimator is not classifier,
        f"norm={theirs.norm}": theirs.norm not in (math.inf, "inf", 2),
        "targeted attacks": theirs.targeted,
        "momentum (decay)": theirs.decay,
        "restarts (num_random_init > 1)": theirs.num_random_init > 1,
        "random_eps": theirs.random_eps,
        "an array for eps": np.ndim(theirs.eps) or np.ndim(theirs.eps_step),
        "a summary writer": theirs.summary_writer is not None,
        "arrays for clip_values": clip_values is not None and np.size(clip_values) > 2,
        "NumPy preprocessing": not classifier.all_framework_preprocessing,
        "preprocessing defences": defences,
    }
    return next((name for name, value in present.items() if value), None)
