"""Recipes: named compositions of `pieces.yaml`, or YAML files, with `--set` overrides on top. Needs no torch."""

import itertools
from collections.abc import Iterable
from functools import cache, reduce
from importlib import resources
from pathlib import Path
from typing import Any

from ams_adapters.suggest import unknown
from ams_bench.recipes.parsing import Settings, parse_assignment, parse_yaml, read_yaml

_MAX_EXTENDS = 20


@cache
def _pieces() -> Settings:
    return parse_yaml(resources.files(__name__).joinpath("pieces.yaml").read_bytes(), "pieces.yaml")


def merge(base: Settings, changes: Settings) -> Settings:
    merged = dict(base)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge(merged[key], value) if both else value
    return merged


def catalogue() -> list[str]:
    lines = (itertools.product(*alternatives) for alternatives in _pieces()["catalogue"])
    return ["-".join(filter(None, words)) for words in itertools.chain(*lines)]


def compose(name: str) -> Settings:
    pieces, (data, *words) = _pieces(), name.split("-")
    length = 2 if "-".join(words[:2]) in pieces["methods"] else 1
    method, additions = "-".join(words[:length]), words[length:]
    if data not in pieces["data"] or method not in pieces["methods"] or set(additions) - pieces["additions"].keys():
        raise unknown("recipe", name, catalogue())

    def adjusted(piece: Settings) -> Settings:
        cases = [case for other, case in piece.get("with", {}).items() if other in (data, method, *additions)]
        return reduce(merge, map(adjusted, cases), {key: value for key, value in piece.items() if key != "with"})

    chosen = [pieces["data"][data], pieces["methods"][method], *(pieces["additions"][word] for word in additions)]
    return reduce(merge, map(adjusted, chosen))


def resolve(recipe: str, assignments: Iterable[str] = ()) -> Settings:
    """The settings of a named recipe or a YAML file, after `KEY=VALUE` assignments."""
    return reduce(merge, map(parse_assignment, assignments), _read(recipe, Path(), 0))


def _read(recipe: str, folder: Path, depth: int) -> Settings:
    if not recipe.lower().endswith((".yaml", ".yml")):
        return compose(recipe)
    if depth > _MAX_EXTENDS:
        raise ValueError(f"{recipe} extends itself, or more than {_MAX_EXTENDS} other files.")
    path = folder / Path(recipe).expanduser()
    settings: dict[str, Any] = read_yaml(path)
    parent = settings.pop("extends", None)
    return settings if parent is None else merge(_read(str(parent), path.parent, depth + 1), settings)
