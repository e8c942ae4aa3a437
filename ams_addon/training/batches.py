"""Where batches come from: tensors on the device, arrays on disk, or someone's DataLoader."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ams_addon.training import ranks
from ams_addon.training.augment import Augmentation

logger = logging.getLogger("ams")
_READ_AHEAD = 4


@dataclass(frozen=True)
class Batch:
    """Inputs, optional labels, each sample's index in the data set, and whatever the step adds by name."""

    x: Tensor
    y: Tensor | None = None
    index: Tensor | None = None
    extras: dict[str, Tensor] = field(default_factory=dict)

    @property
    def labels(self) -> Tensor:
        if self.y is None:
            raise ValueError("This method needs labels, and the data have none.")
        return self.y

    @property
    def indices(self) -> Tensor:
        if self.index is None:
            raise ValueError("This method needs each sample's data-set index, and these batches carry none.")
        return self.index

    def __getitem__(self, name: str) -> Tensor:
        return self.extras[name]

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in (self.x, self.y, self.index, *self.extras.values()) if tensor is not None]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        y, index = (None if tensor is None else change(tensor) for tensor in (self.y, self.index))
        return Batch(change(self.x), y, index, {name: change(tensor) for name, tensor in self.extras.items()})


class BatchSource(Protocol):
    """What the trainer iterates over."""

    @property
    def samples(self) -> int | None:
        """How many indices there are, or None if samples have none."""

    def __len__(self) -> int: ...

    def epoch(self, number: int, device: torch.device | str = "cpu") -> Iterator[Batch]: ...


def as_floats(images: Tensor) -> Tensor:
    return images.float().div_(255) if images.dtype == torch.uint8 else images.float()


@dataclass
class Pool:
    """Images (N×C×H×W, uint8 or floats in [0, 1]) and their labels.

    Tensors move to the device whole. Anything else that an array of row numbers can index, such as a memory map, is
    read a batch at a time on a background thread. `rows` restricts the pool to those rows without copying.
    """

    images: Any
    labels: Any = None
    rows: np.ndarray | None = None

    def __post_init__(self) -> None:
        if self.labels is not None and len(self.labels) != len(self.images):
            raise ValueError(f"There are {len(self.images)} images and {len(self.labels)} labels.")

    def __len__(self) -> int:
        return len(self.images if self.rows is None else self.rows)

    @property
    def resident(self) -> bool:
        return isinstance(self.images, Tensor)

    def subset(self, rows: np.ndarray) -> "Pool":
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def to(self, device: torch.device | str) -> "Pool":
        if not self.resident:
            return self
        rows = slice(None) if self.rows is None else torch.as_tensor(self.rows)
        labels = None if self.labels is None else torch.as_tensor(self.labels)[rows].to(device, torch.long)
        return Pool(self.images[rows].to(device), labels)

    def take(self, index: Tensor) -> Batch:
        """The samples at `index`, in their stored type."""
        rows: Any = index if self.resident else index.numpy()
        if self.rows is not None:
            rows = self.rows[index.numpy()]
        labels = None if self.labels is None else self.labels[rows]
        if isinstance(labels, np.ndarray):
            labels = torch.from_numpy(labels.astype(np.int64))
        return Batch(torch.as_tensor(self.images[rows]), labels, index)


def seeded_permutation(count: int, *key: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(key).permutation(count))


def _prefetched(load: Callable[[Tensor], Batch], jobs: Iterable[Tensor]) -> Iterator[Batch]:
    with ThreadPoolExecutor(max_workers=1) as reader:
        pending: deque[Future[Batch]] = deque()
        for job in jobs:
            pending.append(reader.submit(load, job))
            if len(pending) > _READ_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def read_batches(
    pool: Pool, indices: list[Tensor], device: torch.device | str, augment: Augmentation | None
) -> Iterator[Batch]:
    """Float batches on `device`. A resident pool must be there already."""
    if pool.resident:
        loaded: Iterable[Batch] = map(pool.take, torch.cat(indices).to(device).split([len(rows) for rows in indices]))
    else:
        loaded = _prefetched(pool.take, indices)
    for batch in loaded:
        batch = batch.map(lambda tensor: tensor.to(device, non_blocking=True))
        x = as_floats(batch.x)
        yield replace(batch, x=augment(x) if augment and len(x) else x)


class Batches:
    """A shuffled pass over a pool each epoch. `batch_size` is the global batch, which ranks share equally."""

    def __init__(self, pool: Pool, batch_size: int = 128, *, augment: Augmentation | None = None, seed: int = 0):
        world = ranks.world_size()
        if batch_size < 1 or batch_size % world:
            raise ValueError(f"batch_size must be a positive multiple of the {world} process(es), not {batch_size}.")
        if len(pool) < 2 * world:
            raise ValueError(f"{len(pool)} training sample(s) are too few.")
        self.pool, self.batch_size, self.augment, self.seed = pool, batch_size, augment, seed
        last = len(pool) % batch_size
        dropped = last if last < 2 * world else last % world  # a batch of one breaks BatchNorm
        self._used = len(pool) - dropped
        if dropped:
            logger.warning("Each epoch leaves out %d random sample(s) that would not make a usable batch.", dropped)

    @property
    def samples(self) -> int | None:
        return len(self.pool)

    def __len__(self) -> int:
        return math.ceil(self._used / self.batch_size)

    def epoch(self, number: int, device: torch.device | str = "cpu") -> Iterator[Batch]:
        self.pool = self.pool.to(device)
        order = seeded_permutation(len(self.pool), self.seed, number)[: self._used]
        indices = [rows[ranks.rank() :: ranks.world_size()] for rows in order.split(self.batch_size)]
        return read_batches(self.pool, indices, device, self.augment)


class LoaderBatches:
    """Any DataLoader that yields (x, y) or (x, y, index). Under `torchrun` it brings its own DistributedSampler."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    @property
    def samples(self) -> int | None:
        return len(self.loader.dataset) if hasattr(self.loader, "dataset") else None

    def __len__(self) -> int:
        return len(self.loader)

    def epoch(self, number: int, device: torch.device | str = "cpu") -> Iterator[Batch]:
        if hasattr(getattr(self.loader, "sampler", None), "set_epoch"):
            self.loader.sampler.set_epoch(number)
        for position, item in enumerate(self.loader):
            x, *rest = (tensor.to(device, non_blocking=True) for tensor in item)
            if len(x) == 1 and position and getattr(self.loader, "batch_size", None) != 1:
                if number == 1:
                    logger.warning("Each epoch leaves out its last batch of one sample, which would break BatchNorm.")
                continue
            yield Batch(as_floats(x), *(tensor.long().reshape(len(x)) for tensor in rest))  # type: ignore[arg-type]
