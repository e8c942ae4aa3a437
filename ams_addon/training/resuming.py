"""Tells whether a checkpoint is of the very run that a trainer was asked for."""

import logging
import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ams_addon.contract.errors import UserError
from ams_addon.data.batch import BatchSource
from ams_addon.data.pool import Pool
from ams_addon.storage.digest import digest, state_digest
from ams_addon.storage.provenance import Provenance, describe, dotted
from ams_addon.training.checks.validation import Validation
from ams_addon.training.optimising.schedule import Rates
from ams_addon.training.parts import Part

logger = logging.getLogger("ams")

_STANDARD_ERRORS = 6  # within which two draws of one initialiser agree
# The start of the run that each model was left in the middle of, as in a notebook after an interrupt.
_UNDER_WAY: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()


def provenance_of(
    model: nn.Module,
    parts: Sequence[Part],
    rates: Rates,
    batches: BatchSource,
    validation: Validation | None,
    **settings: Any,
) -> Provenance:
    """The record of a trainer's arguments. `parts` includes the objective, and `settings` are its plain options."""
    settings = {"method": " + ".join(part.key for part in parts), **settings, **rates.settings()}
    for part in parts:
        settings |= dotted(describe(part.options()), prefix=f"{part.key}.")
    tensors = [(name, list(tensor.shape)) for name, tensor in model.state_dict().items() if isinstance(tensor, Tensor)]
    layers = [type(module).__name__ for module in model.modules()]
    contents: dict[str, str | None] = {"network": digest(tensors, layers), "validation images": None}
    if validation is not None:
        contents |= Pool(validation.x, validation.y).digests("validation")
    data = batches.provenance() if hasattr(batches, "provenance") else Provenance()  # a user's own source may lack it
    return Provenance(settings | data.settings, contents | data.contents)


@dataclass(frozen=True)
class StartingWeights:
    """The weights that a run began from: their digest, and each tensor's size and standard deviation."""

    digest: str
    spreads: dict[str, tuple[int, float]]

    @classmethod
    def of(cls, model: nn.Module) -> "StartingWeights":
        """From the model as it is now."""
        state = model.state_dict()
        tensors = {name: value for name, value in state.items() if isinstance(value, Tensor) and value.numel() > 1}
        spreads = {name: (tensor.numel(), tensor.cpu().double().std().item()) for name, tensor in tensors.items()}
        return cls(state_digest(state), spreads)

    def note_under_way(self, model: nn.Module) -> None:
        """Remember, for this process, that `model` is being trained from these weights."""
        _UNDER_WAY[model] = self.digest

    def check_resumed_by(self, model: nn.Module, saved: Mapping[str, Tensor], *, finished: bool, cure: str) -> None:
        """Refuse to replace the model's weights with the `saved` ones, unless they are those of this very run.

        A script that sets no seed draws new weights each time it starts. It may still finish its run.
        """
        given = StartingWeights.of(model)
        if given.digest in (self.digest, state_digest(saved)) or _UNDER_WAY.get(model) == self.digest:
            return
        if finished or not self._drawn_alike(given):
            raise UserError(f"The checkpoint is of a run that started from other weights than this model's. {cure}")
        logger.warning("Resuming: the checkpoint's weights replace the model's freshly drawn ones.")

    def _drawn_alike(self, other: "StartingWeights") -> bool:
        for name, (count, spread) in self.spreads.items():
            other_spread = other.spreads[name][1]
            tolerance = _STANDARD_ERRORS * max(spread, other_spread) / math.sqrt(count)
            if (spread == 0) != (other_spread == 0) or abs(spread - other_spread) > tolerance:
                return False
        return True
