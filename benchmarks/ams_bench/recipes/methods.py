"""The table of methods that recipes can name: ours, the paper's rivals, and those of other installed packages."""

from functools import cache
from importlib import metadata

import ams_addon.forgetting
import ams_addon.methods
import ams_addon.methods.advcl  # noqa: F401
import ams_bench.rivals  # noqa: F401
from ams_addon.training import Objective, Part

ENTRY_POINT_GROUP = "ams_addon.methods"
# What an objective's constructor gets from the run, if it asks for it.
SUPPLIED_BY_THE_RUN = ("attack", "attack_mode", "threat", "pseudo_labels")


def objectives() -> dict[str, type[Objective]]:
    """The base methods, by key."""
    return {key: kind for key, kind in all_methods().items() if issubclass(kind, Objective)}


def parts() -> dict[str, type[Part]]:
    """The modifications, by key."""
    return {key: kind for key, kind in all_methods().items() if not issubclass(kind, Objective)}


def all_methods() -> dict[str, type[Part]]:
    """Both, in alphabetical order, so that the order of imports decides nothing."""
    _import_installed_methods()
    return dict(sorted(Part.registry.items()))


@cache
def _import_installed_methods() -> None:
    for entry_point in metadata.entry_points(group=ENTRY_POINT_GROUP):
        entry_point.load()
