"""The experiments of `experiments.yaml`, and the scale at which they run."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib import resources
from typing import Any

import yaml

from ams_addon.contract.errors import UserError, unknown
from ams_bench.output.tables import Table


@dataclass
class Row:
    """One line of a paper's table.

    Args:
        label: as the table has it.
        recipe: None for a line that the paper only quotes.
        set: assignments on top of the recipe.
        init: the recipe whose run this one fine-tunes.
        surrogate: the recipe whose run, with another seed, black-box attacks are crafted on.
        paper: the printed figures, by column.
    """

    label: str
    recipe: str | None = None
    set: list[str] = field(default_factory=list)
    init: str | None = None
    surrogate: str | None = None
    paper: list[float | None] = field(default_factory=list)

    def printed(self, column: int) -> float | None:
        """The paper's figure in that column, if it has one."""
        return self.paper[column] if column < len(self.paper) else None


@dataclass
class Experiment:
    """A table or figure of a paper. Its `assignments` apply to every row."""

    name: str
    title: str
    columns: list[str]
    assignments: list[str]
    rows: list[Row]

    @classmethod
    def named(cls, name: str) -> "Experiment":
        """The one called, in any case and spacing, such as "table3"."""
        entries = _entries()
        key = next((key for key in entries if key.lower() == name.lower().replace(" ", "")), None)
        if key is None:
            raise unknown("experiment", name, entries)
        entry = entries[key]
        return cls(key, entry["title"], entry["columns"], entry["set"], [Row(**row) for row in entry["rows"]])

    def restricted_to(self, text: str) -> "Experiment":
        """With only the rows whose label holds `text`."""
        rows = [row for row in self.rows if text.lower() in row.label.lower()]
        if not rows:
            raise UserError(f"No row of {self.name} has {text!r} in its label.")
        return replace(self, rows=rows)


@dataclass
class Scale:
    """Departures from the paper. Any of them moves our figures into a column of their own."""

    assignments: Sequence[str] = ()
    images: int | None = None
    fast: bool = False

    @property
    def reduced(self) -> bool:
        """Whether there is any."""
        return bool(str(self))

    def column(self, column: str) -> str:
        """What is measured for the paper's column."""
        return column.replace("autoattack", "fast") if self.fast else column

    def __str__(self) -> str:
        more = [f"{self.images} test images" if self.images else "", "fast for autoattack" if self.fast else ""]
        return ", ".join(filter(None, [*self.assignments, *more]))


def listing() -> Table:
    """Each experiment's name and title."""
    return Table(["name", "what it shows"], [[name, entry["title"]] for name, entry in _entries().items()])


def _entries() -> dict[str, Any]:
    return yaml.safe_load(resources.files("ams_bench.reproduce").joinpath("experiments.yaml").read_bytes())
