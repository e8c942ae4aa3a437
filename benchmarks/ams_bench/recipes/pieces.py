"""Recipes: named compositions of `pieces.yaml`, or YAML files, with `--set` overrides on top. Needs no torch."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, reduce
from importlib import resources
from pathlib import Path

from ams_addon.contract.errors import UserError, unknown
from ams_bench.recipes.parsing import Settings, parse_assignment, parse_yaml, read_yaml

_MAX_EXTENDS = 20


@dataclass(frozen=True)
class Recipe:
    """Settings by where they come from. Each layer overrides the one before.

    Args:
        named: those of a named recipe.
        from_files: those of YAML files.
        assigned: those of the command line.
        from_a_run: one of the files is a run's `config.yaml`, which someone else may have written.
    """

    named: Settings
    from_files: Settings
    assigned: Settings
    from_a_run: bool = False

    def settings(self, defaults: Settings | None = None) -> Settings:
        """All the layers merged. `defaults` override the named recipe, but nothing that the user wrote."""
        return reduce(merge, (self.named, defaults or {}, self.from_files, self.assigned))

    def with_assignments(self, assignments: Iterable[str]) -> "Recipe":
        """This recipe after more `KEY=VALUE` assignments."""
        return replace(self, assigned=reduce(merge, map(parse_assignment, assignments), self.assigned))

    def with_values(self, values: Settings) -> "Recipe":
        """This recipe with more settings on top."""
        return replace(self, assigned=merge(self.assigned, values))


def read_recipe(recipe: str, assignments: Iterable[str] = ()) -> Recipe:
    """A named recipe or a YAML file, with `KEY=VALUE` assignments."""
    from_files: Settings = {}
    from_a_run = False
    folder = Path()
    parent: str | None = recipe
    for _ in range(_MAX_EXTENDS + 1):
        if parent is None or not parent.lower().endswith((".yaml", ".yml")):
            named = {} if parent is None else compose(parent)
            return Recipe(named, from_files, {}, from_a_run).with_assignments(assignments)
        path = folder / Path(parent).expanduser()
        settings = read_yaml(path)
        extended = settings.pop("extends", None)
        parent = None if extended is None else str(extended)
        from_files = merge(settings, from_files)
        folder = path.parent
        from_a_run |= (folder / "run.json").exists()
    raise UserError(f"{recipe} extends itself, or more than {_MAX_EXTENDS} other files.")


def merge(base: Settings, changes: Settings) -> Settings:
    """`base` with `changes`, section by section."""
    merged = dict(base)
    for key, value in changes.items():
        both_are_sections = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if both_are_sections else value
    return merged


def catalogue() -> list[str]:
    """The names that `ams recipes` lists."""
    lines = (itertools.product(*alternatives) for alternatives in _pieces()["catalogue"])
    return ["-".join(filter(None, words)) for words in itertools.chain(*lines)]


def compose(name: str) -> Settings:
    """The settings of DATA-METHOD and any additions."""
    pieces = _pieces()
    data, *words = name.split("-")
    method_length = 2 if "-".join(words[:2]) in pieces["methods"] else 1
    method = "-".join(words[:method_length])
    additions = words[method_length:]
    if data not in pieces["data"] or method not in pieces["methods"] or set(additions) - pieces["additions"].keys():
        raise unknown("recipe", name, catalogue())

    def adjusted(piece: Settings) -> Settings:
        own = {key: value for key, value in piece.items() if key != "with"}
        cases = [case for other, case in piece.get("with", {}).items() if other in (data, method, *additions)]
        return reduce(merge, map(adjusted, cases), own)

    chosen = [pieces["data"][data], pieces["methods"][method], *(pieces["additions"][word] for word in additions)]
    return reduce(merge, map(adjusted, chosen))


@cache
def _pieces() -> Settings:
    return parse_yaml(resources.files("ams_bench.recipes").joinpath("pieces.yaml").read_bytes(), "pieces.yaml")
