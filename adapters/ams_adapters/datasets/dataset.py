"""A loaded data set, and the one way in which images are held out of it."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ams_addon.training import Pool
from ams_addon.training.batches import as_floats

MAX_HELD_OUT = 1024


@dataclass
class Dataset:
    """`name` is set only for a published set that was verified to be whole, since leaderboards depend on it."""

    train: Pool
    test: Pool | None
    classes: list[str]
    name: str | None = None

    @cached_property
    def image_shape(self) -> tuple[int, ...]:
        return tuple(read(self.train, 1)[0].shape[1:])

    @cached_property
    def fingerprint(self) -> str:
        """Of the training set, in its order."""
        images, hashed = self.train.images, hashlib.sha256()
        hashed.update(np.ascontiguousarray(images.numpy()).data if self.train.resident else images.identity().encode())
        if self.train.labels is not None:
            hashed.update(np.ascontiguousarray(self.train.labels, np.int64).data)
        return hashed.hexdigest()[:16]

    def test_set(self, count: int | None = None) -> tuple[Tensor, Tensor]:
        """All the test images, or `count` of them. A subset is spread over the classes, as folders come sorted."""
        if self.test is None:
            raise ValueError("These data have no test set: add x_test and y_test, or a test/ folder.")
        if count is not None and count < 1:
            raise ValueError(f"The number of test images must be at least 1, not {count}.")
        return read(self.test if count is None else self.test.subset(stratified_rows(self.test, count, key=2)))


def read(pool: Pool, count: int | None = None) -> tuple[Tensor, Tensor]:
    """The first `count` images of a pool in their stored type, and their labels (zeros if it has none)."""
    batch = pool.take(torch.arange(min(len(pool), count or len(pool))))
    return batch.x, torch.zeros(len(batch.x), dtype=torch.long) if batch.y is None else batch.y


def channel_statistics(pool: Pool) -> tuple[tuple[float, ...], tuple[float, ...]]:
    sample = pool.subset(np.linspace(0, len(pool) - 1, min(len(pool), 2000 if pool.resident else 256)).astype(int))
    std, mean = torch.std_mean(as_floats(read(sample)[0]), dim=(0, 2, 3))
    return tuple(round(v, 3) for v in mean.tolist()), tuple(max(round(v, 3), 0.01) for v in std.tolist())


def stratified_rows(pool: Pool, count: int, key: int) -> np.ndarray:
    """`count` sorted row numbers with the pool's class proportions. No run's seed has a say in them."""
    rng = np.random.default_rng(key)
    labels = np.zeros(len(pool.images), int) if pool.labels is None else np.asarray(pool.labels)
    labels = labels if pool.rows is None else labels[pool.rows]
    order = np.lexsort((rng.random(len(labels)), labels))
    count = min(count, len(labels))
    return np.sort(order[((np.arange(count) + 0.5) * len(labels) / count).astype(int)])


def held_out_rows(pool: Pool) -> np.ndarray:
    if len(pool) < 10:
        raise ValueError(f"{len(pool)} training images are too few: a tenth is held out, so at least 10 are needed.")
    return stratified_rows(pool, min(len(pool) // 10, MAX_HELD_OUT), key=0)
