"""The configuration that a recipe stands for, given its `init` and whatever its folder already holds."""

from pathlib import Path

from ams_adapters.networks import ModelSpec
from ams_adapters.weights.ours import Weights
from ams_addon.contract.errors import UserError
from ams_bench.recipes.defaults import model_defaults
from ams_bench.recipes.parsing import Settings
from ams_bench.recipes.pieces import Recipe
from ams_bench.recipes.schema import Config, make_config
from ams_bench.runs.folder import Run
from ams_bench.runs.lineage import open_weights


def configure(recipe: Recipe, folder: Path | None = None, init_network: ModelSpec | None = None) -> Config:
    """The recipe with the defaults that suit its model. `init_network` stands in for an `init` yet to be trained."""
    init = make_config(recipe.settings()).init
    if init is not None and init_network is None and init.exists():
        init_network = open_init(init)[0].spec
    defaults = model_defaults(recipe, init_network)
    if folder is not None and Run(folder).exists and Run(folder).record.version == 1:
        defaults = _version_1_defaults(Run(folder).config, defaults)
    return make_config(recipe.settings(defaults))


def open_init(path: Path) -> tuple[Weights, Run | None]:
    """The weights that `init` names, and their run."""
    weights, run = open_weights(path)
    if weights is None:
        raise UserError(
            f"init: {path} does not say which network it is for. Make a run of it first, and name that: "
            f"ams import {path} --model NAME --normalise NAME --data DATA --out RUN"
        )
    return weights, run


def _version_1_defaults(stored: Config, defaults: Settings) -> Settings:
    """A run of version 1 goes on with what it had where the defaults have changed since."""
    settings = stored.settings()
    attack = {"allow_short": True, "step_fraction": None, "step_size": stored.attack.step_size}
    return {key: settings.get(key) for key in defaults} | {"attack": attack, "test_fraction": 0}
