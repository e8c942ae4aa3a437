"""Images and labels, on the device or on disk, and how rows of them become batches."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ams_addon.contract.errors import UserError
from ams_addon.contract.inputs import as_floats
from ams_addon.contract.labels import class_indices
from ams_addon.data.augment import Augmentation
from ams_addon.data.batch import Batch
from ams_addon.storage.digest import digest, sample_ids

_BATCHES_READ_AHEAD = 4
_ROWS_AT_ONCE = 1024


@dataclass
class Pool:
    """Images and their labels.

    Args:
        images: N×C×H×W, uint8 or floats in [0, 1]. A tensor moves to the device whole. Anything else that an array
            of row numbers can index, such as a memory map, is read a batch at a time on a background thread.
        labels: N class indices or one-hot rows, if there are any.
        rows: restricts the pool to these rows without copying.
        known_ids: [N, ids of each], for a loader that knows them without decoding every image; see `ids`.
    """

    images: Any
    labels: Any = None
    rows: np.ndarray | None = None
    known_ids: np.ndarray | None = None

    def __post_init__(self) -> None:
        if self.labels is None:
            return
        if len(self.labels) != len(self.images):
            raise UserError(f"There are {len(self.images)} images and {len(self.labels)} labels.")
        if not isinstance(self.labels, np.memmap):  # those may be too many to read now
            self.labels = class_indices(self.labels)

    def __len__(self) -> int:
        return len(self.images if self.rows is None else self.rows)

    @property
    def resident(self) -> bool:
        """Whether the images are a tensor in memory."""
        return isinstance(self.images, Tensor)

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The shape of one sample, such as (channels, height, width)."""
        return tuple(self.take(torch.zeros(1, dtype=torch.long)).x.shape[1:])

    def subset(self, rows: np.ndarray) -> "Pool":
        """The pool of these of its rows. It shares the images."""
        return replace(self, rows=rows if self.rows is None else self.rows[rows])

    def relabelled(self, new_labels: np.ndarray) -> "Pool":
        """The same images, with each label `i` replaced by `new_labels[i]`."""
        return self if self.labels is None else replace(self, labels=new_labels[np.asarray(self.labels)])

    def to(self, device: torch.device | str) -> "Pool":
        """A resident pool's own rows on `device`. A pool that is read from disk stays where it is."""
        if not self.resident:
            return self
        rows = slice(None) if self.rows is None else torch.as_tensor(self.rows)
        labels = None if self.labels is None else class_indices(self.labels[rows]).to(device)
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

    def read(self) -> tuple[Tensor, Tensor]:
        """All its images in their stored type, and their labels (zeros if it has none)."""
        batch = self.take(torch.arange(len(self)))
        return batch.x, torch.zeros(len(self), dtype=torch.long) if batch.y is None else batch.y

    def all_labels(self) -> np.ndarray:
        """The labels of its rows, [samples]; zeros if it has none."""
        if self.labels is None:
            return np.zeros(len(self), np.int64)
        labels = self.labels.cpu().numpy() if isinstance(self.labels, Tensor) else self.labels
        return labels if self.rows is None else labels[self.rows]

    def ids(self) -> np.ndarray:
        """What identifies each image's content, [samples, ids of each]. Two images that share any id are the same."""
        if self.known_ids is None:
            everything = Pool(self.images)
            chunks = torch.arange(len(everything)).split(_ROWS_AT_ONCE)
            self.known_ids = np.concatenate([sample_ids(everything.take(rows).x) for rows in chunks])[:, None]
        return self.known_ids if self.rows is None else self.known_ids[self.rows]

    def digests(self, name: str) -> dict[str, str | None]:
        """The entries of a `Provenance` for these images and labels, in their order."""
        labels = None if self.labels is None else digest(self.all_labels().astype(np.int64))
        return {f"{name} images": digest(self.ids()[:, 0]), f"{name} labels": labels}


def read_batches(
    pool: Pool, indices: list[Tensor], device: torch.device | str, augment: Augmentation | None
) -> Iterator[Batch]:
    """A float batch on `device` for each tensor of row numbers. A resident pool must be there already."""
    loaded: Iterable[Batch]
    if pool.resident:
        on_device = torch.cat(indices).to(device).split([len(rows) for rows in indices])  # one transfer an epoch
        loaded = map(pool.take, on_device)
    else:
        loaded = _read_ahead(pool.take, indices)
    for stored in loaded:
        batch = stored.map(lambda tensor: tensor.to(device, non_blocking=True))
        x = as_floats(batch.x)
        yield replace(batch, x=augment(x) if augment and len(x) else x)


def _read_ahead(load: Callable[[Tensor], Batch], jobs: Iterable[Tensor]) -> Iterator[Batch]:
    with ThreadPoolExecutor(max_workers=1) as reader:
        pending: deque[Future[Batch]] = deque()
        for job in jobs:
            pending.append(reader.submit(load, job))
            if len(pending) > _BATCHES_READ_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
