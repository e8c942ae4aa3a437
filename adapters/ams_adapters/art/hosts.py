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
from ams_addon.contract.errors import UserError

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
    """One of ART's trainers. `step_owner.<step_name>` runs its updates, backward pass and optimiser included."""

    trainer: Any
    step_owner: Any
    step_name: str
    attacks: list[Any]

    @classmethod
    def of(cls, trainer: Any) -> "Host":
        """Describe `trainer`, or refuse one to which AMS does not apply."""
        for kind, reason in _REFUSED.items():
            if isinstance(trainer, kind):
                raise UserError(f"AMS does not apply to {kind.__name__}: {reason}.")
        if isinstance(trainer, trainers.AdversarialTrainerMadryPGD):
            host = cls(trainer, trainer.classifier, "fit", trainer.trainer.attacks)
        elif isinstance(trainer, trainers.AdversarialTrainer):
            host = cls(trainer, trainer.classifier, "fit", trainer.attacks)
        elif isinstance(trainer, _WITH_ONE_ATTACK):
            host = cls(trainer, trainer, "_batch_process", [trainer._attack])
        elif isinstance(trainer, trainers.AdversarialTrainerFBFPyTorch):
            host = cls(trainer, trainer, "_batch_process", [])
        else:
            raise UserError(f"with_ams takes one of ART's adversarial trainers, not a {type(trainer).__name__}.")
        _check_classifier(trainer.classifier)
        return host

    @property
    def is_fbf(self) -> bool:
        """Whether it is the "fast is better than free" trainer, whose attack is written inline."""
        return isinstance(self.trainer, trainers.AdversarialTrainerFBFPyTorch)

    @property
    def attacks_within_step(self) -> bool:
        """Whether the step is given clean images. The other trainers attack first, and then call `classifier.fit`."""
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
            except UserError as error:
                raise UserError(f"{error} Give eps and eps_step in the units of your images.") from None


def _check_classifier(classifier: Any) -> None:
    if not isinstance(classifier, PyTorchClassifier):
        raise UserError(f"AMS needs a PyTorchClassifier, not a {type(classifier).__name__}.")
    if not isinstance(classifier.loss, nn.Module):
        raise UserError("The classifier's loss must be a module, such as nn.CrossEntropyLoss(), not a function.")
    model = classifier.model
    if isinstance(model, nn.Sequential) and type(model).forward is not nn.Sequential.forward:
        raise UserError("ART skips the forward() of an nn.Sequential's subclass. Subclass nn.Module instead.")


class AcceptedScheduler(_LRScheduler):
    """ART's TRADES and AWP test for this legacy base class, which no current scheduler has."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def step(self, epoch: int | None = None) -> None:
        """Step the real scheduler."""
        self._scheduler.step()
