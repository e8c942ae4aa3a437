"""Shuffled passes over one pool."""

import logging
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ams_addon.contract.errors import UserError
from ams_addon.contract.options import Count, Natural, checked
from ams_addon.data.augment import Augmentation
from ams_addon.data.batch import Batch
from ams_addon.data.pool import Pool, read_batches
from ams_addon.runtime import ranks
from ams_addon.storage.provenance import Provenance, describe

logger = logging.getLogger("ams")


class Batches:
    """A shuffled pass over a pool each epoch.

    Args:
        pool: the training images.
        batch_size: the global batch, which ranks share equally.
        augment: a function of a whole float batch, on its device.
        seed: with the epoch's number, it alone decides the order.

    Example:
        for batch in Batches(Pool(x, y), 128).epoch(1, "cuda"):
            train_on(batch.x, batch.y)
    """

    @checked
    def __init__(
        self, pool: Pool, batch_size: Count = 128, *, augment: Augmentation | None = None, seed: Natural = 0
    ) -> None:
        check_ranks_can_share(batch_size)
        smallest_batch = 2 * ranks.world_size()  # a batch of one breaks BatchNorm
        if len(pool) < smallest_batch:
            raise UserError(f"{len(pool)} training sample(s) are too few.")
        self.pool = pool
        self.batch_size = batch_size
        self.augment = augment
        self.seed = seed
        last_batch = len(pool) % batch_size
        dropped = last_batch if last_batch < smallest_batch else last_batch % ranks.world_size()
        self._used = len(pool) - dropped
        if dropped:
            logger.warning("Each epoch leaves out %d random sample(s) that would not make a usable batch.", dropped)

    @property
    def samples(self) -> int | None:
        """The size of the pool."""
        return len(self.pool)

    def __len__(self) -> int:
        return math.ceil(self._used / self.batch_size)

    def epoch(self, number: int, device: torch.device | str = "cpu") -> Iterator[Batch]:
        """This rank's share of the batches of epoch `number`, counted from 1."""
        self.pool = self.pool.to(device)
        order = seeded_permutation(len(self.pool), self.seed, number)[: self._used]
        indices = [rows[ranks.rank() :: ranks.world_size()] for rows in order.split(self.batch_size)]
        return read_batches(self.pool, indices, device, self.augment)

    def provenance(self) -> Provenance:
        """The digests of the pool, and the settings."""
        settings = {"batch_size": self.batch_size, "augment": describe(self.augment), "batches.seed": self.seed}
        return Provenance(settings, self.pool.digests("training"))


def check_ranks_can_share(batch_size: int) -> None:
    """Refuse a global batch that does not split evenly."""
    if batch_size % ranks.world_size():
        raise UserError(f"batch_size must be a multiple of the {ranks.world_size()} processes, not {batch_size}.")


def seeded_permutation(count: int, *key: int) -> Tensor:
    """An order of `count` rows that depends only on `key`."""
    return torch.from_numpy(np.random.default_rng(key).permutation(count))
