"""Where a run's or a result's images came from, so that they can be read again and compared with today's."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ams_adapters.datasets import Dataset, load_dataset
from ams_adapters.datasets.dataset import Layout, PixelRange
from ams_adapters.datasets.published import is_downloaded
from ams_addon.contract.errors import UserError
from ams_addon.data.augment import with_channels
from ams_addon.data.pool import Pool
from ams_bench.recipes.schema import Config

logger = logging.getLogger("ams")


@dataclass(frozen=True)
class DataSource:
    """The arguments of `load_dataset`, and the share of unsplit data that is for testing."""

    name: str | None = None
    path: Path | None = None
    image_size: int | tuple[int, int] | None = None
    layout: Layout | None = None
    pixel_range: PixelRange | None = None
    test_fraction: float = 0.0

    @classmethod
    def of(cls, config: Config) -> "DataSource":
        """The data that a configuration names."""
        fields = (config.image_size, config.layout, config.pixel_range, config.test_fraction)
        return cls(config.dataset, config.data, *fields)

    def __str__(self) -> str:
        return str(self.path or self.name)

    @property
    def is_at_hand(self) -> bool:
        """Whether it can be read without a download."""
        return is_downloaded(self.name) if self.path is None else self.path.exists()

    def load(self, *, test_only: bool = False) -> Dataset:
        """Read it as it is now."""
        options = {"layout": self.layout, "pixel_range": self.pixel_range, "test_only": test_only}
        dataset = load_dataset(self.name, self.path, self.image_size, **options)  # type: ignore[arg-type]
        return dataset.with_test_split(self.test_fraction)


@dataclass(frozen=True)
class LabelledImages:
    """Test images as a model takes them. `published` names the published set, if they are all of its test images."""

    pool: Pool
    published: str | None


@dataclass(frozen=True)
class EvaluationSource:
    """Test images: `images` of those in `data`, or all, with the model's `classes` and number of `channels`."""

    data: DataSource
    classes: tuple[str, ...]
    channels: int
    images: int | None = None

    def select(self, dataset: Dataset) -> LabelledImages:
        """Those images, from `data` as it was loaded."""
        everything = dataset.test_set()
        if not dataset.classes:
            raise UserError(f"The images in {self.data} have no labels. Put them in a folder for each class.")
        relabelled = dataset.with_classes(self.classes)
        pool = relabelled.test_set(self.images)
        as_published = len(pool) == len(everything) and (pool.all_labels() == everything.all_labels()).all()
        if len(pool.image_shape) == 3 and pool.image_shape[0] != self.channels:
            return LabelledImages(_with_channels(pool, self.channels), published=None)
        return LabelledImages(pool, dataset.name if as_published else None)


def _with_channels(pool: Pool, channels: int) -> Pool:
    logger.warning("%d image(s) are converted to %s for the model.", len(pool), "grey" if channels == 1 else "RGB")
    x, y = pool.read()
    converted = Pool(with_channels(x, channels), y)
    both_ids = torch.cat([torch.from_numpy(each.ids()) for each in (converted, pool)], dim=1)
    return replace(converted, known_ids=both_ids.numpy())
