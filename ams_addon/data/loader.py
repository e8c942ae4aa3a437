"""Someone else's DataLoader as a source of batches."""

import itertools
import logging
from collections.abc import Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from ams_addon.contract.errors import UserError
from ams_addon.contract.inputs import as_floats, unpack_item
from ams_addon.contract.labels import class_indices
from ams_addon.data.batch import Batch
from ams_addon.isolation import forked_randomness
from ams_addon.runtime import ranks
from ams_addon.storage.digest import digest_of_all, state_digest
from ams_addon.storage.provenance import Provenance

logger = logging.getLogger("ams")

_SAMPLES_READ_FOR_DIGEST = 4096
_SAMPLES_READ_TWICE = 8


class LoaderBatches:
    """Any DataLoader that yields (x, y), (x, y, index) or dicts with the usual keys.

    Labels are indices or one-hot. Under `torchrun` the loader brings its own DistributedSampler.
    """

    def __init__(self, loader: Any) -> None:
        try:
            self._steps = len(loader)
        except TypeError:
            raise UserError("The batches must have a length, from which the schedule is planned.") from None
        if isinstance(loader, Tensor | np.ndarray | tuple | torch.utils.data.Dataset) or not self._steps:
            raise UserError("Expected a DataLoader with at least one batch, or Batches(Pool(x, y)).")
        self.loader = loader

    @property
    def samples(self) -> int | None:
        """The size of the loader's data set, if it has one."""
        dataset = getattr(self.loader, "dataset", None)
        return len(dataset) if isinstance(dataset, Sized) else None

    def __len__(self) -> int:
        return self._steps

    def epoch(self, number: int, device: torch.device | str = "cpu") -> Iterator[Batch]:
        """One pass over the loader. A sampler that takes the epoch's number is given it."""
        if hasattr(getattr(self.loader, "sampler", None), "set_epoch"):
            self.loader.sampler.set_epoch(number)
        for position, item in enumerate(self.loader):
            x, y, index = unpack_item(item)
            if len(x) == 1 and position and getattr(self.loader, "batch_size", None) != 1:
                if number == 1:
                    logger.warning("Each epoch leaves out its last batch of one sample, which would break BatchNorm.")
                continue
            yield Batch(
                x=as_floats(x.to(device, non_blocking=True)),
                y=None if y is None else class_indices(y).to(device, non_blocking=True),
                index=None if index is None else index.long().reshape(len(x)).to(device, non_blocking=True),
            )

    def provenance(self) -> Provenance:
        """The digests of the data: all of tensors and lists, and up to 4,096 evenly spaced samples of other sets."""
        batch_size = getattr(self.loader, "batch_size", None)
        settings = {"steps in an epoch": len(self), "batch_size": batch_size and batch_size * ranks.world_size()}
        dataset = getattr(self.loader, "dataset", None)
        if isinstance(dataset, TensorDataset):
            return Provenance(settings, _digests([dataset.tensors]))
        if isinstance(self.loader, Sequence):
            return Provenance(settings, _digests(self.loader))
        if not isinstance(self.loader, DataLoader) or isinstance(dataset, IterableDataset):
            return Provenance(settings)  # reading a stream would use it up
        first, second = (self._sampled_digests(_SAMPLES_READ_TWICE) for _ in range(2))
        contents = self._sampled_digests(_SAMPLES_READ_FOR_DIGEST)
        # An augmentation with a generator of its own never gives the same pixels twice.
        repeatable = {name: content for name, content in contents.items() if first[name] == second[name]}
        return Provenance(settings, repeatable)

    def _sampled_digests(self, most: int) -> dict[str, str | None]:
        dataset = self.loader.dataset
        rows = np.unique(np.linspace(0, len(dataset) - 1, most).astype(int)).tolist()
        in_order = DataLoader(dataset, batch_size=1, sampler=rows, collate_fn=self.loader.collate_fn)
        with forked_randomness(0):
            return _digests(in_order if self.loader.batch_sampler else (dataset[row] for row in rows))


def _digests(items: Any) -> dict[str, str | None]:
    pairs = [[state_digest(field) for field in itertools.islice(unpack_item(item), 2)] for item in items]
    return {
        "training images": digest_of_all(images for images, _ in pairs),
        "training labels": digest_of_all(labels for _, labels in pairs),
    }
