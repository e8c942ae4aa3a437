"""Batches that mix real and generated images in a fixed proportion."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ams_addon.contract.errors import UserError
from ams_addon.contract.options import Count, Fraction, Natural, checked
from ams_addon.data.augment import Augmentation
from ams_addon.data.batch import Batch
from ams_addon.data.batches import check_ranks_can_share, seeded_permutation
from ams_addon.data.pool import Pool, read_batches
from ams_addon.runtime import ranks
from ams_addon.storage.provenance import Provenance, describe


class MixedBatches:
    """Real images in shuffled passes that run on across epochs, and generated ones drawn with replacement.

    Args:
        real: the real training images.
        generated: images of the same shape, with labels of the same classes.
        batch_size: the global batch.
        fraction: the generated share of each batch.
        full_pass: an epoch sees every real image (Sehwag), instead of lasting ⌈real / batch_size⌉ steps (Wang).
        augment: a function of a whole float batch, on its device.
        augment_generated: False augments only the real images.
        seed: with the epoch's number, it alone decides which images are drawn.

    Example:
        for batch in MixedBatches(Pool(x, y), Pool(generated_x, generated_y)).epoch(1, "cuda"):
            train_on(batch.x, batch.y)
    """

    samples = None  # generated images have no place in a per-sample table

    @checked
    def __init__(
        self,
        real: Pool,
        generated: Pool,
        batch_size: Count = 512,
        *,
        fraction: Fraction = 0.7,
        full_pass: bool = False,
        augment: Augmentation | None = None,
        augment_generated: bool = True,
        seed: Natural = 0,
    ) -> None:
        self.generated_count = math.floor(fraction * batch_size + 1e-9)
        self.real_count = batch_size - self.generated_count
        if self.generated_count < 1 or self.real_count < 1:
            raise UserError(f"A fraction of {fraction} leaves no room for both kinds in a batch of {batch_size}.")
        check_ranks_can_share(batch_size)
        if generated.image_shape != real.image_shape:
            shapes = f"{generated.image_shape} (channels, height, width); real ones are {real.image_shape}"
            raise UserError(f"Generated images are {shapes}.")
        self.real = real
        self.generated = generated
        self.augment = augment
        self.augment_generated = augment_generated
        self.seed = seed
        self._steps = math.ceil(len(real) / (self.real_count if full_pass else batch_size))

    def __len__(self) -> int:
        return self._steps

    def epoch(self, number: int, device: torch.device | str = "cpu") -> Iterator[Batch]:
        """This rank's share of the batches of epoch `number`, counted from 1. Real images come first in each."""
        self.real = self.real.to(device)
        self.generated = self.generated.to(device)
        rank = ranks.rank()
        world = ranks.world_size()
        real_rows = self._real_rows(number)[:, rank::world]
        generated_rows = self._generated_rows(number)[:, (rank - self.real_count) % world :: world]
        augment_generated = self.augment if self.augment_generated else None
        for real, generated in zip(
            read_batches(self.real, list(real_rows), device, self.augment),
            read_batches(self.generated, list(generated_rows), device, augment_generated),
            strict=True,
        ):
            yield Batch(torch.cat([real.x, generated.x]), torch.cat([real.labels, generated.labels]))

    def provenance(self) -> Provenance:
        """The digests of both pools, and the settings."""
        settings = {
            "batch_size": self.real_count + self.generated_count,
            "generated images in a batch": self.generated_count,
            "steps in an epoch": len(self),
            "augment": describe(self.augment),
            "augment_generated": self.augment_generated,
            "batches.seed": self.seed,
        }
        return Provenance(settings, self.real.digests("training") | self.generated.digests("generated"))

    def _real_rows(self, epoch: int) -> Tensor:
        """[steps, real images in a batch], cut from an endless sequence of shuffled passes."""
        size = len(self.real)
        wanted = len(self) * self.real_count
        first_pass, offset = divmod((epoch - 1) * wanted, size)
        passes = range(first_pass, first_pass + math.ceil((offset + wanted) / size))
        sequence = torch.cat([seeded_permutation(size, self.seed, each) for each in passes])
        return sequence[offset : offset + wanted].view(len(self), -1)

    def _generated_rows(self, epoch: int) -> Tensor:
        generator = np.random.default_rng((self.seed, epoch, 1))
        return torch.from_numpy(generator.integers(len(self.generated), size=(len(self), self.generated_count)))
