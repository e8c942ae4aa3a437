"""A loaded data set, and the options that say how to read one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from ams_adapters.datasets.classes import are_numbers, numbered, positions
from ams_addon.contract.errors import UserError
from ams_addon.contract.options import Count, check_fields
from ams_addon.data.pool import Pool
from ams_addon.data.splitting import TEST_SUBSET_KEY, split_by_content, stratified_rows
from ams_addon.storage.digest import digest

Layout = Literal["splits", "classes", "signals"]
PixelRange = tuple[float, float]
SplitName = Literal["train", "test", "val"]

RANGE_CURE = "Say which values are black and white: --set pixel_range=[0,4095], or --pixel-range 0,4095."
_SPLIT_WORDS: dict[SplitName, str] = {
    "train": "train(ing)?",
    "test": "test(ing)?",
    "val": "val(id(ation)?)?|eval(uation)?|dev|hold_?out",
}


def split_named(name: str) -> SplitName | None:
    """The split that a name such as "Training", "seg_test" or "val2017" stands for, if any."""
    words = re.split(r"[^a-z]+", name.lower())
    for split, pattern in _SPLIT_WORDS.items():
        if any(re.fullmatch(f"({pattern})(set|data|images)?", word) for word in words):
            return split
    return None


@dataclass(frozen=True)
class Reading:
    """How to read a data set. `load_dataset` describes the options; `size` is (height, width)."""

    size: tuple[Count, ...] | None = None
    layout: Layout | None = None
    pixel_range: PixelRange | None = None
    test_only: bool = False

    def __post_init__(self) -> None:
        check_fields(self)
        if self.pixel_range is not None and not (
            len(self.pixel_range) == 2 and self.pixel_range[0] < self.pixel_range[1]
        ):
            raise UserError(f"pixel_range must be (black, white), with black the lower, not {self.pixel_range}.")


@dataclass
class Dataset:
    """Training and test images. Either may be absent.

    Args:
        train: the training images; or all of them, if the data are `unsplit`.
        test: the test images.
        classes: the name of each label. It is empty for images without labels.
        name: set only for a published set that was verified to be whole, since leaderboards depend on it.
        unsplit: the data do not say which images are for training.
    """

    train: Pool | None
    test: Pool | None
    classes: list[str]
    name: str | None = None
    unsplit: bool = False

    @cached_property
    def input_shape(self) -> tuple[int, ...]:
        """Of one sample: (channels, height, width) for images."""
        return (self.train or self.test_set()).image_shape

    @cached_property
    def fingerprint(self) -> str:
        """The digest of the training images and their labels, in their order."""
        pool = self.training_set()
        labels = [] if pool.labels is None else [pool.all_labels().astype(np.int64)]
        if pool.resident and pool.rows is None:
            return digest(pool.images, *labels)
        decoded, _ = pool.subset(np.arange(min(len(pool), 8))).read()  # a file's bytes do not say how it is read
        return digest(decoded, pool.ids()[:, 0], *labels)

    def training_set(self) -> Pool:
        """`train`, for what cannot do without it."""
        if self.train is None:
            raise UserError("These data have only a test set: add x_train and y_train, or a train/ folder.")
        return self.train

    def test_set(self, count: int | None = None) -> Pool:
        """All the test images, or `count` of them, spread over the classes. `read()` gives their tensors."""
        if self.test is None:
            raise UserError("These data have no test set: add x_test and y_test, or a test/ folder.")
        if count is not None and count < 1:
            raise UserError(f"The number of test images must be at least 1, not {count}.")
        return self.test if count is None else self.test.subset(stratified_rows(self.test, count, TEST_SUBSET_KEY))

    def with_test_split(self, fraction: float) -> "Dataset":
        """Unsplit data, with that share of each class set aside for testing. Other data come back as they are."""
        if not (self.unsplit and self.classes and fraction):
            return self
        train, test = split_by_content(self.training_set(), fraction)
        return replace(self, train=train or None, test=test or None, unsplit=False)

    def with_classes(self, classes: Sequence[str], whose: str = "the model") -> "Dataset":
        """The same images, labelled by their classes' positions in `classes`, which may have more.

        Classes are matched by name. Labels that have no names are taken as they are, if they are as many.
        """
        nameless = self.classes == numbered(len(classes)) and not are_numbers(classes)
        relabel = np.arange(len(classes)) if nameless else positions(self.classes, classes, "The data set", whose)
        train, test = (pool and pool.relabelled(np.asarray(relabel)) for pool in (self.train, self.test))
        return replace(self, train=train, test=test, classes=list(classes))
