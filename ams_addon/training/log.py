"""The log: a line for each epoch."""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict, cast

import torch
from torch import Tensor

from ams_addon.runtime import ranks
from ams_addon.training.parts import Part, Result


class _AlwaysLogged(TypedDict):
    epoch: int
    teachers: int
    lr: float
    loss: float
    train_images: int
    train_seconds: float


class LogLine(_AlwaysLogged, total=False):
    """One epoch, as a dict. It also holds the mean of each loss term and metric, and what the parts report.

    Every line has `epoch`, `teachers`, `lr`, `loss`, `train_images` and `train_seconds`. Accuracies are fractions, and
    the balanced ones are means over the classes.
    """

    train_robust: float
    collapsed: bool
    collapses: int
    attack_steps: int
    teacher_epochs: list[int]
    teacher_share: list[float]
    val_clean: float
    val_pgd20: float
    best_epoch: int
    val_balanced_clean: float
    val_balanced_pgd20: float


_TRAINERS_OWN = {"epoch", "lr", "loss", "train_images", "train_seconds"}


def add_entries(entries: dict[str, Any], more: Mapping[str, Any], key: str) -> None:
    """Add a part's entries to those of the others. Where a name is taken, the part's `key` goes before it."""
    for name, value in more.items():
        taken = name in entries or name in _TRAINERS_OWN or name.startswith("val_")
        entries[f"{key}_{name}" if taken else name] = value


class EpochTotals:
    """Sums each step's figures on the device, so that the host need not wait for them."""

    def __init__(self, device: torch.device) -> None:
        self.loss = torch.zeros((), device=device)
        self._sums: dict[str, Tensor] = {}
        self._images = 0

    def add(self, result: Result) -> None:
        """Count one step."""
        count = len(result.batch.x)
        figures: dict[str, Tensor] = {}
        add_entries(figures, result.terms, "term")
        add_entries(figures, result.metrics, "metric")
        for name, value in figures.items():
            self._sums[name] = torch.add(self._sums.get(name, torch.zeros_like(value)), value, alpha=count)
        self.loss = torch.add(self.loss, result.loss, alpha=count)
        self._images += count

    def line(self, epoch: int, lr: float, parts: Iterable[Part]) -> LogLine:
        """The means over all ranks, with the parts' reports. The caller fills in the seconds."""
        images = int(ranks.total(torch.tensor(self._images, device=self.loss.device)))
        entries = {name: (ranks.total(total) / images).tolist() for name, total in self._sums.items()}
        for part in parts:
            add_entries(entries, part.report(), part.key)
        loss = (ranks.total(self.loss) / images).item()
        line = {"epoch": epoch, "teachers": 0, "lr": lr, "loss": loss, **entries, "train_images": images}
        return cast(LogLine, line)
