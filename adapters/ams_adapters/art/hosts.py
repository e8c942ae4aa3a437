"""What differs between ART's trainers, and the faults of theirs that we head off."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from art.defences import trainer as trainers
from art.estimators.classification import PyTorchClassifier
from torch import nn
from torch.optim.lr_scheduler import _LRScheduler

from ams_addon.attacks import ThreatModel

_REFUSED = {
    trainers.AdversarialTrainerCertifiedPytorch: "it trains on certified bounds, not on adversarial examples",
    trainers.AdversarialTrainerCertifiedIBPPyTorch: "it trains on interval bounds, not on adversarial examples",
    trainers.DPInstaHideTrainer: "it trains on noisy mixtures and makes no adversarial examples",
}
_WITH_ONE_ATTACK = (
    trainers.AdversarialTrainerTRADESPyTorch,
    trainers.AdversarialTrainerAWPPyTorch,
    trainers.AdversarialTrainerOAATPyTorch,
)


@dataclass
class Host:
    """`step_owner.<step_name>` runs one update, backward pass and optimiser included."""

    trainer: Any
    step_owner: Any
    step_name: str
    attacks: list[Any]

    @classmethod
    def of(cls, trainer: Any) -> "Host":
        for kind, reason in _REFUSED.items():
            if isinstance(trainer, kind):
                raise TypeError(f"AMS does not apply to {kind.__name__}: {reason}.")
        if isinstance(trainer, trainers.AdversarialTrainerMadryPGD):
            host = cls(trainer, trainer.classifier, "fit", trainer.trainer.attacks)
        elif isinstance(trainer, trainers.AdversarialTrainer):
            host = cls(trainer, trainer.classifier, "fit", trainer.attacks)
        elif isinstance(trainer, _WITH_ONE_ATTACK):
            host = cls(trainer, trainer, "_batch_process", [trainer._attack])
        elif isinstance(trainer, trainers.AdversarialTrainerFBFPyTorch):
            host = cls(trainer, trainer, "_batch_process", [])
        else:
            raise TypeError(f"with_ams takes one of ART's adversarial trainers, not a {type(trainer).__name__}.")
        classifier = trainer.classifier
        if not isinstance(classifier, PyTorchClassifier):
            raise TypeError(f"AMS needs a PyTorchClassifier, not a {type(classifier).__name__}.")
        if not isinstance(classifier.loss, nn.Module):
            raise TypeError("The classifier's loss must be a module, such as nn.CrossEntropyLoss(), not a function.")
        if isinstance(classifier.model, nn.Sequential) and type(classifier.model).forward is not nn.Sequential.forward:
            raise TypeError("ART skips the forward() of an nn.Sequential's subclass. Subclass nn.Module instead.")
        return host

    @property
    def is_fbf(self) -> bool:
        return isinstance(self.trainer, trainers.AdversarialTrainerFBFPyTorch)

    @property
    def attacks_within_step(self) -> bool:
        return self.step_owner is self.trainer

    def check_radius(self, x: np.ndarray) -> None:
        """MadryPGD and FBF default to a radius of 8, which is meant for pixels up to 255."""
        clip_values = self.trainer.classifier.clip_values
        values = x if clip_values is None else clip_values
        bounds = (float(np.min(values)), float(np.max(values)))
        radii = [attack.eps for attack in self.attacks if getattr(attack, "norm", None) in (math.inf, "inf")]
        for radius in [self.trainer._eps] if self.is_fbf else radii:
            try:
                ThreatModel("Linf", float(np.min(radius)), bounds)
            except ValueError as error:
                raise ValueError(f"{error} Give eps and eps_step in the units of your images.") from None


class AcceptedScheduler(_LRScheduler):
    """ART's TRADES and AWP test for this legacy base class, which no current scheduler has."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def step(self, epoch: int | None = None) -> None:
        self._scheduler.step()
