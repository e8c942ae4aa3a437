"""Batches that mix real and generated images in a fixed proportion."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from ams_addon.training import ranks
from ams_addon.training.augment import Augmentation
from ams_addon.training.batches import Batch, Pool, read_batches, seeded_permutation


class MixedBatches:
    """Real images in shuffled passes that run on across epochs, and generated ones drawn with replacement.

        for batch in MixedBatches(Pool(x, y), Pool(generated_x, generated_y)).epoch(1, "cuda"):
            train_on(batch.x, batch.y)

    Args:
        batch_size: the global batch.
        fraction: the generated share of each batch.
        full_pass: an epoch sees every real image (Sehwag), instead of lasting ⌈real / batch_size⌉ steps (Wang).
        augment_generated: False augments only the real images.
    """

    samples = None  # generated images have no place in a per-sample table

    def __init__(
        self,
        real: Pool,
        generated: Pool,
        batch_size: int = 512,
        *,
        fraction: float = 0.7,
        full_pass: bool = False,
        augment: Augmentation | None = None,
        augment_generated: bool = True,
        seed: int = 0,
    ) -> None:
        self.generated_count = math.floor(fraction * batch_size + 1e-9)
        self.real_count = batch_size - self.generated_count
        if self.generated_count < 1 or self.real_count < 1:
            raise ValueError(f"A fraction of {fraction} leaves no room for both kinds in a batch of {batch_size}.")
        if batch_size % ranks.world_size():
            raise ValueError(f"batch_size must be a multiple of the {ranks.world_size()} processes, not {batch_size}.")
        shapes = [tuple(pool.take(torch.zeros(1, dtype=torch.long)).x.shape[1:]) for pool in (real, generated)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"Generated images are {shapes[1]} (channels, height, width); real ones are {shapes[0]}.")
        self.real, self.generated, self.seed = real, generated, seed
        self.augment, self.augment_generated = augment, augment_generated
        self._steps = math.ceil(len(real) / (self.real_count if full_pass else batch_size))

    def __len__(self) -> int:
        return self._steps

    def epoch(self, number: int, device: torch.device | str = "cpu") -> Iterator[Batch]:
        """The batches of epoch `number`, counted from 1. They depend on nothing but the seed and that number."""
        self.real, self.generated = self.real.to(device), self.generated.to(device)
        size, wanted = len(self.real), len(self) * self.real_count
        first_pass, offset = divmod((number - 1) * wanted, size)
        passes = range(first_pass, first_pass + math.ceil((offset + wanted) / size))
        real = torch.cat([seeded_permutation(size, self.seed, each) for each in passes])[offset : offset + wanted]
        draws = np.random.default_rng((self.seed, number, 1)).integers(
            len(self.generated), size=(len(self), self.generated_count)
        )
        rank, world = ranks.rank(), ranks.world_size()
        real_rows = real.view(len(self), -1)[:, rank::world]
        generated_rows = torch.from_numpy(draws)[:, (rank - self.real_count) % world :: world]
        for first, second in zip(
            read_batches(self.real, list(real_rows), device, self.augment),
            read_batches(
                self.generated, list(generated_rows), device, self.augment if self.augment_generated else None
            ),
            strict=True,
        ):
            yield Batch(torch.cat([first.x, second.x]), torch.cat([first.labels, second.labels]))
