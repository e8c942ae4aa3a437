"""Weight files: ours, which describe their own network, and other people's. No pickled code in them ever runs."""

from pathlib import Path

from torch import nn

from ams_adapters.networks import ModelSpec
from ams_adapters.weights.foreign import import_weights, trainer_checkpoints
from ams_adapters.weights.ours import read_weights, save_weights
from ams_addon.contract.errors import UserError

__all__ = ["load_model", "save_weights"]


def load_model(
    path: str | Path, spec: ModelSpec | None = None, *, key: str | None = None, trust_code: bool = False
) -> nn.Module:
    """The classifier in a weights file, or a run's best one, in eval mode.

    Args:
        path: a file, or a run's folder.
        spec: the network, for a file that we did not write.
        key: which set of weights to take from a file that holds several, such as "state_dict_ema".
        trust_code: let the code run that the file names as its model, now and from now on.

    Example:
        model = load_model("runs/a/best.safetensors")
        theirs = load_model("theirs.pt", ModelSpec("wrn-34-10"))
    """
    file = weights_file(Path(path))
    weights = read_weights(file)
    if weights is None:
        if spec is None:
            raise UserError(f"{file} does not say which network it is for. Use load_model(path, ModelSpec(...)).")
        weights = import_weights(file, spec, key or next(iter(trainer_checkpoints(file)), None))
    weights.check_classifies(file)
    if trust_code and weights.spec.code is not None:
        weights.spec.code.trust()
    return weights.build()


def weights_file(path: Path) -> Path:
    """`path` itself, or in a folder the file that holds its model."""
    if not path.exists():
        raise UserError(f"There is no run or weights file at {path}.")
    if not path.is_dir():
        return path
    for name in ("best.safetensors", "checkpoint.pt"):
        if (path / name).exists() and (name != "checkpoint.pt" or not (path / "run.json").exists()):
            return path / name
    raise UserError(f"{path} holds no best.safetensors. Name a weights file, or the folder of a trained run.")
