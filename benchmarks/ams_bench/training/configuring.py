"""The configuration that a recipe stands for, given its `init` and whatever its folder already holds."""

from pathlib import Path

from ams_adapters.networks import ModelSpec
from ams_adapters.user_code import UserCode, is_user_code
from ams_addon.contract.errors import UserError
from ams_bench.recipes.defaults import data_defaults, model_defaults
from ams_bench.recipes.parsing import Settings
from ams_bench.recipes.pieces import Recipe
from ams_bench.recipes.schema import Config, make_config
from ams_bench.runs.folder import Run
from ams_bench.runs.lineage import open_our_weights


def configure(recipe: Recipe, folder: Path | None = None, init_network: ModelSpec | None = None) -> Config:
    """The recipe with the defaults that suit its model. `init_network` stands in for an `init` yet to be trained."""
    config = checked_settings(recipe)
    init = config.init
    if init is not None and init_network is None and init.exists():
        init_network = open_our_weights(init)[0].spec
    defaults = data_defaults(recipe) | model_defaults(recipe, config, init_network)
    if folder is not None and Run(folder).exists and Run(folder).record.version == 1:
        defaults = _version_1_defaults(Run(folder).config, defaults)
    return make_config(recipe.settings(defaults))


def checked_settings(recipe: Recipe) -> Config:
    """The recipe, validated, without the defaults that only its model can tell. No code that it names has run."""
    config = make_config(recipe.settings(data_defaults(recipe)))
    named_by_a_run = recipe.from_a_run and "model" not in recipe.assigned
    if named_by_a_run and config.model is not None and is_user_code(config.model):
        try:
            UserCode.read(config.model).check_trusted()
        except UserError as error:
            raise UserError(
                f"A run's config.yaml names code. To run it, name it yourself: --set model={config.model}"
            ) from error
    return config


def _version_1_defaults(stored: Config, defaults: Settings) -> Settings:
    """A run of version 1 goes on with what it had where the defaults have changed since."""
    settings = stored.settings()
    attack = {"allow_short": True, "step_fraction": None, "step_size": stored.attack.step_size}
    return {key: settings.get(key) for key in defaults} | {"attack": attack, "test_fraction": 0}
