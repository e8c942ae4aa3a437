"""Defaults that depend on the data or the model. Every command that trains gets its configuration here."""

import os
from pathlib import Path

from ams_adapters.datasets.npz import holds_signals
from ams_adapters.networks import ModelSpec
from ams_adapters.user_code import is_user_code
from ams_bench.recipes.parsing import Settings
from ams_bench.recipes.pieces import Recipe, merge
from ams_bench.recipes.schema import Config

_FOR_SIGNALS = {"layout": "signals", "augment": "none", "model": "mlp"}
_RATES = {"adamw": 5e-4}  # SGD keeps the recipe's
_FINE_TUNING_RATES = {"sgd": 0.01, "adamw": 1e-4}
# Without BatchNorm, the paper's SGD at 0.1 leaves most networks at chance.
_WITHOUT_BATCHNORM = {
    "optimizer": {"name": "adamw", "weight_decay": 0.05, "decay_norms": False},
    "schedule": {"kind": "cosine", "warmup": 0.1, "per_step": True},
    "clipping": {},
}


def data_defaults(recipe: Recipe) -> Settings:
    """What suits the recipe's data, if they are feature vectors or signals."""
    settings = recipe.settings()
    data = settings.get("data")
    in_a_file = isinstance(data, str | Path) and holds_signals(Path(os.path.expanduser(data)))  # noqa: PTH111
    return dict(_FOR_SIGNALS) if in_a_file or settings.get("layout") == "signals" else {}


def model_defaults(recipe: Recipe, config: Config, init_network: ModelSpec | None) -> Settings:
    """What suits the recipe's model better than the paper's settings. `config` is the recipe without these defaults.

    `init_network` is that of its `init`. A named recipe that names its optimiser, and a YAML file with any of its
    settings, keep theirs.
    """
    defaults: Settings = {"model": None} if config.init and "model" not in recipe.named else {}
    if config.model is not None and is_user_code(config.model):  # by the contract, it normalises for itself
        defaults["normalise"] = False
    if "name" in recipe.named.get("optimizer", {}) or "optimizer" in recipe.from_files:
        return defaults

    network = init_network or (ModelSpec(config.model) if config.model else None)
    name = config.optimizer.name
    if network is not None and "name" not in recipe.assigned.get("optimizer", {}) and not _suits_sgd(network):
        defaults = merge(defaults, _WITHOUT_BATCHNORM)
        name = "adamw"
    fine_tunes = config.pretrained or config.init is not None
    rate = (_FINE_TUNING_RATES if fine_tunes else _RATES).get(name)
    return defaults if rate is None else merge(defaults, {"optimizer": {"lr": rate}})


def describe_optimizer(config: Config) -> str:
    """Such as "sgd at 0.1"."""
    return f"{config.optimizer.name} at {config.optimizer.lr:g}"


def _suits_sgd(network: ModelSpec) -> bool:
    layers = " ".join(network.layer_types())
    return "BatchNorm" in layers and "Attention" not in layers
