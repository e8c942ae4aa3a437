"""The experiments of `experiments.yaml`, and the scale at which they run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import yaml

from ams_adapters.suggest import unknown
from ams_bench.tables import Table


@dataclass
class Row:
    label: str
    recipe: str | None = None
    set: list[str] = field(default_factory=list)
    init: str | None = None  # the recipe whose run this one fine-tunes
    surrogate: str | None = None  # the recipe whose run, with another seed, black-box attacks are crafted on
    paper: list[float | None] = field(default_factory=list)

    def printed(self, position: int) -> float | None:
        return self.paper[position] if position < len(self.paper) else None


@dataclass
class Experiment:
    name: str
    title: str
    columns: list[str]
    assignments: list[str]
    rows: list[Row]

    @classmethod
    def named(cls, name: str) -> "Experiment":
        known = {key.lower(): (key, entry) for key, entry in _entries().items()}
        if (wanted := name.lower().replace(" ", "")) not in known:
            raise unknown("experiment", name, _entries())
        key, entry = known[wanted]
        return cls(key, entry["title"], entry["columns"], entry["set"], [Row(**row) for row in entry["rows"]])


@dataclass
class Scale:
    """Departures from the paper. Any of them moves our figures into a column of their own."""

    assignments: Sequence[str] = ()
    images: int | None = None
    fast: bool = False

    @property
    def reduced(self) -> bool:
        return bool(str(self))

    def column(self, column: str) -> str:
        return column.replace("autoattack", "fast") if self.fast else column

    def __str__(self) -> str:
        more = [f"{self.images} test images" if self.images else "", "fast for autoattack" if self.fast else ""]
        return ", ".join(filter(None, [*self.assignments, *more]))


def _entries() -> dict[str, Any]:
    return yaml.safe_load(resources.files("ams_bench.reproduce").joinpath("experiments.yaml").read_bytes())


def listing() -> Table:
    return Table(["name", "what it shows"], [[name, entry["title"]] for name, entry in _entries().items()])
