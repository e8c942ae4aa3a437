"""Makes RobustBench's PyPI release usable. It depends on `pyautoattack` but imports `autoattack`."""

import importlib
import importlib.util
import pickle
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from filelock import FileLock
from torch import Tensor, nn

from ams_adapters.cache import cache_folder
from ams_adapters.extras import MissingExtraError, needs_extra
from ams_addon.contract.errors import UserError, first_line, unknown
from ams_addon.storage.digest import digest

OVERWRITTEN_CURE = "pip install --force-reinstall --no-deps robustbench==1.1.1"


class _OriginalInterface:
    """pyautoattack behind the calls that RobustBench makes to the original package."""

    def __init__(self, model: nn.Module, *, log_path: object = None, **options: Any) -> None:
        self._suite = importlib.import_module("pyautoattack").AutoAttack(model, **options)

    def run_standard_evaluation(self, x: Tensor, y: Tensor, bs: int = 250, state_path: object = None) -> Tensor:
        if state_path is not None:
            raise UserError("aa_state_path is broken in this release. Use evaluate(..., resume_from=) instead.")
        return self._suite.run_standard_evaluation(x, y, batch_size=bs)[0]


def package_folder() -> Path:
    """Where RobustBench is installed, found without importing it."""
    spec = importlib.util.find_spec("robustbench")
    if spec is None or not spec.submodule_search_locations:
        raise MissingExtraError("robustbench", extra="robustbench")
    return Path(next(iter(spec.submodule_search_locations)))


def is_overwritten() -> bool:
    """torchattacks ships an old, partial `robustbench` package under the same name."""
    start = package_folder() / "__init__.py"
    return not start.exists() or "\nfrom .eval import benchmark" not in start.read_text()


def import_robustbench() -> ModuleType:
    """The real `robustbench` package, with a working `benchmark()` and `load_model()`."""
    if is_overwritten():
        raise UserError(f"The robustbench package here is torchattacks' partial copy. Run: {OVERWRITTEN_CURE}")
    with needs_extra("robustbench"):
        if "autoattack" not in sys.modules and importlib.util.find_spec("autoattack") is None:
            alias = ModuleType("autoattack")
            vars(alias)["AutoAttack"] = _OriginalInterface
            sys.modules.update({"autoattack": alias, "autoattack.state": importlib.import_module("pyautoattack.state")})
        return importlib.import_module("robustbench")


def load_zoo_model(name: str, dataset: str = "cifar10", norm: str = "Linf", folder: str | Path = "models") -> nn.Module:
    """A zoo model. Its weights are `folder/DATASET/NORM/NAME.pt`, which RobustBench downloads if they are absent."""
    robustbench = import_robustbench()
    zoo = {
        (data.value, threat.value): models
        for data, threats in importlib.import_module("robustbench.model_zoo").model_dicts.items()
        for threat, models in threats.items()
    }
    if (dataset, norm) not in zoo:
        raise unknown("leaderboard", f"{dataset} {norm}", map(" ".join, zoo))
    names = zoo[dataset, norm]
    if name not in names:
        raise unknown(f"{dataset} {norm} zoo model", name, names)
    path = Path(folder, dataset, norm, f"{name}.pt")
    try:
        with FileLock(cache_folder("locks") / digest(str(path.resolve()))):  # another rank may be downloading it
            return robustbench.load_model(name, model_dir=str(folder), dataset=dataset, threat_model=norm)
    except (pickle.UnpicklingError, EOFError, RuntimeError) as error:
        cure = f"If {path} is a saved web page or a partial download, delete it."
        raise UserError(f"RobustBench cannot load {name}: {first_line(error)} {cure}") from error
