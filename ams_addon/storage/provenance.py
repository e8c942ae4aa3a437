"""The record of what went into a run. Resuming, pairing, ranking and exporting all ask it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import numpy as np
from torch import Tensor

from ams_addon.contract.errors import UserError
from ams_addon.storage.digest import digest

_IDS_AT_ONCE = 2**18


@dataclass(frozen=True)
class Provenance:
    """All that decides a run's outcome. Nothing in it is a path, so files may move.

    What a record has no entry for is unknown. Older formats recorded less.

    Args:
        settings: plain values by dotted name, such as "optimizer.lr".
        contents: digests by a name for people, such as "training images". None says that the run used no such thing.
    """

    settings: dict[str, Any] = field(default_factory=dict)
    contents: dict[str, str | None] = field(default_factory=dict)

    def differences(self, now: "Provenance") -> dict[str, str]:
        """In words, by name, each entry that both records have and that differs."""
        changes = {}
        for name, value in self.settings.items():
            if now.settings.get(name, value) != value:
                changes[name] = f"{name} was {value}, now {now.settings[name]}"
        for name, content in self.contents.items():
            if now.contents.get(name, content) != content:
                changes[name] = f"other {name}"
        return changes

    def check_resumed_by(self, now: "Provenance", folder: object, cure: str) -> None:
        """Refuse to go on with this run, kept in `folder`, under another record."""
        changes = self.differences(now)
        if changes:
            raise UserError(f"{folder} holds another run ({'; '.join(changes.values())}). {cure}")


def dotted(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted name: {"ams": {"weight": 1}} becomes {"ams.weight": 1}."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= dotted(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def describe(value: Any) -> Any:
    """An option's value as plain values for `Provenance.settings`. A function is known only by its name."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.item() if value.ndim == 0 else digest(value)
    if isinstance(value, float):
        return value
    if isinstance(value, Mapping):
        return {str(key): describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if is_dataclass(value) and not isinstance(value, type):
        return {each.name: describe(getattr(value, each.name)) for each in fields(value) if each.init}
    return getattr(value, "__name__", type(value).__name__)


def _no_ids() -> np.ndarray:
    return np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class Lineage:
    """What a model has seen, in its own run and through any chain of earlier ones. It travels with the weights.

    Args:
        trained: the ids of the images that it was trained or clustered on.
        held_out: the ids of the images by which its checkpoints were chosen.
        datasets: the digests of its training sets, earliest first.
        selected_on_test: some checkpoint in the chain was chosen on the test set.
        generated: it saw generated images.
        outside_data: it began from weights, or learned from labels, that come from other data.
        complete: False if some link of the chain recorded nothing, so that it may have seen more.
    """

    trained: np.ndarray = field(default_factory=_no_ids)
    held_out: np.ndarray = field(default_factory=_no_ids)
    datasets: tuple[str, ...] = ()
    selected_on_test: bool = False
    generated: bool = False
    outside_data: bool = False
    complete: bool = True

    def followed_by(self, later: "Lineage") -> "Lineage":
        """The lineage of a model that starts from this one and then goes through `later`."""
        return Lineage(
            trained=np.union1d(self.trained, later.trained),
            held_out=np.union1d(self.held_out, later.held_out),
            datasets=tuple(dict.fromkeys(self.datasets + later.datasets)),
            selected_on_test=self.selected_on_test or later.selected_on_test,
            generated=self.generated or later.generated,
            outside_data=self.outside_data or later.outside_data,
            complete=self.complete and later.complete,
        )

    def has_seen(self, ids: np.ndarray) -> np.ndarray:
        """Which images, [samples, ids of each], it was trained on or chosen by."""
        return among(ids, self.trained) | among(ids, self.held_out)


def among(ids: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Which images, [samples, ids of each], have an id in `known`: a bool per sample."""
    chunks = np.array_split(ids, 1 + len(ids) // _IDS_AT_ONCE)  # there may be millions, mapped from disk
    return np.concatenate([np.isin(chunk, known).any(1) for chunk in chunks])
