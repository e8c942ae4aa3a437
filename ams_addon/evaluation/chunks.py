"""Keeps finished chunks of an attack on disk, so that an interrupted evaluation resumes."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ams_addon import __version__
from ams_addon.attacks import ThreatModel
from ams_addon.attacks.losses import margin
from ams_addon.attacks.pgd import input_gradient
from ams_addon.contract.errors import UserError
from ams_addon.evaluation.model import PreparedModel
from ams_addon.isolation import autograd_enabled, forked_randomness
from ams_addon.storage.digest import digest
from ams_addon.storage.files import load_tensors, save_tensors

_GRADIENTS_PROBED = 4
_LOGIT_TOLERANCE = 1e-4
_GRADIENT_TOLERANCE = 1e-2  # rounding can flip a few ReLUs


@dataclass
class ChunkOutcome:
    """What an attack did to one chunk. `survived` is a bool per image; `examples` and `audit` are kept as dicts."""

    survived: Tensor
    seconds: float
    findings: list[str] = field(default_factory=list)
    examples: list[dict[str, Any]] = field(default_factory=list)
    audit: dict[str, Any] | None = None


class StoredChunk:
    """The place of one chunk's outcome in `folder`. It is found again only for models that compute the same.

    The file is named by the weights, the images and the `settings`. Weights do not say everything, so it also holds the
    models' outputs and gradients near these images, which must match.
    """

    def __init__(
        self, folder: Path, models: list[PreparedModel], x: Tensor, y: Tensor, threat: ThreatModel, settings: Any
    ) -> None:
        identity = [__version__, [model.digest for model in models], asdict(threat), list(x.shape), settings]
        self._path = folder / f"chunk-{digest(identity, x, y)}.pt"
        self._probes = [_probe(model, x, y, threat) for model in models]

    def load(self) -> ChunkOutcome | None:
        """The stored outcome, or None if it must be computed."""
        if not self._path.exists():
            return None
        try:
            stored = load_tensors(self._path)
        except UserError:  # it is only a cache
            return None
        for now, then in zip(self._probes, stored["probes"], strict=True):
            same_logits = _close(now["logits"], then["logits"], _LOGIT_TOLERANCE)
            if not (same_logits and _close(now["gradient"], then["gradient"], _GRADIENT_TOLERANCE)):
                return None
        return ChunkOutcome(**stored["outcome"])

    def save(self, outcome: ChunkOutcome) -> None:
        """Store the outcome."""
        save_tensors({"probes": self._probes, "outcome": vars(outcome)}, self._path)


def _probe(model: PreparedModel, x: Tensor, y: Tensor, threat: ThreatModel) -> dict[str, Tensor]:
    with forked_randomness(0), autograd_enabled():
        near = threat.random_point(x)
        few = slice(_GRADIENTS_PROBED)
        gradient = input_gradient(lambda point: margin(model.exact(point), y[few]), near[few])
    margins = torch.stack([margin(model.logits(points), y) for points in (x, near)])
    return {"logits": margins.cpu(), "gradient": gradient.flatten(1)[:, :: max(1, x[0].numel() // 1024)].cpu().clone()}


def _close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    first = first.nan_to_num(1.0, 1.0, -1.0)
    second = second.nan_to_num(1.0, 1.0, -1.0)
    return bool((first - second).norm() <= tolerance * second.norm())
