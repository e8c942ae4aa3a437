"""A batch, and the interface of whatever yields batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from ams_addon.contract.errors import UserError
from ams_addon.storage.provenance import Provenance


@dataclass(frozen=True)
class Batch:
    """One step's data. `batch["x_adv"]` reads one of its extras.

    Args:
        x: the inputs, [batch, ...].
        y: class indices, [batch], if the data have labels.
        index: each sample's row in the data set, [batch], if that is known.
        extras: whatever the step adds by name.
    """

    x: Tensor
    y: Tensor | None = None
    index: Tensor | None = None
    extras: dict[str, Tensor] = field(default_factory=dict)

    @property
    def labels(self) -> Tensor:
        """`y`, for a method that cannot do without it."""
        if self.y is None:
            raise UserError("This method needs labels, and the data have none.")
        return self.y

    @property
    def indices(self) -> Tensor:
        """`index`, for a method that cannot do without it."""
        if self.index is None:
            raise UserError("This method needs each sample's data-set index, and these batches carry none.")
        return self.index

    def __getitem__(self, name: str) -> Tensor:
        return self.extras[name]

    def tensors(self) -> list[Tensor]:
        """Every tensor that it holds, in a fixed order."""
        return [tensor for tensor in (self.x, self.y, self.index, *self.extras.values()) if tensor is not None]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """A batch in which `change` was applied to every tensor."""
        return Batch(
            x=change(self.x),
            y=None if self.y is None else change(self.y),
            index=None if self.index is None else change(self.index),
            extras={name: change(tensor) for name, tensor in self.extras.items()},
        )


class BatchSource(Protocol):
    """What the trainer iterates over. Its length is the number of steps in an epoch."""

    @property
    def samples(self) -> int | None:
        """How many indices there are, or None if samples have none."""

    def __len__(self) -> int: ...

    def epoch(self, number: int, device: torch.device | str = "cpu") -> Iterator[Batch]:
        """The batches of epoch `number`, counted from 1, as floats on `device`."""

    def provenance(self) -> Provenance:
        """The digests of its data, and its settings."""
