"""A radius that grows during the run, which keeps short attacks sound (Addepalli et al., 2022)."""

from dataclasses import dataclass

from ams_addon.attacks import PGD
from ams_addon.contract.errors import UserError
from ams_addon.contract.options import Fraction, Positive
from ams_addon.training import Part, Traits


@dataclass(eq=False)
class RadiusRamp(Part, key="ramp"):
    """Raises the training attack's radius, and its steps with it, linearly by epoch. Validation keeps the full radius.

    Args:
        length: the fraction of the run that the rise takes.
        peak: the radius at its end, as a multiple of the threat model's.
    """

    length: Fraction = 1.0
    peak: Positive = 1.0

    traits = Traits(needs_attack=True)

    def setup(self) -> None:
        """Refuse an attack whose radius we cannot set."""
        if not isinstance(getattr(self.step.objective, "attack", None), PGD):
            raise UserError("A growing radius needs an objective with our PGD.")

    def begin_epoch(self) -> None:
        """Set this epoch's radius."""
        progress = self.step.epoch / max(self.step.epochs_in(self.length), 1)
        self.step.objective.radius_factor = self.peak * min(progress, 1)
