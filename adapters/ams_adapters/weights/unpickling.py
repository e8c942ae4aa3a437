"""Opens other people's PyTorch checkpoints for their tensors, without running any code that they name."""

import collections
import pickle
import tarfile
import types
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from ams_addon.contract.errors import UserError
from ams_addon.storage.files import UNREADABLE, check_archive


class InertObject:
    """Stands in for every class and function that a checkpoint names. It takes any arguments and does nothing."""

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __call__(self, *_args: Any, **_kwargs: Any) -> "InertObject":
        """Pickles call what `getattr` returned."""
        return InertObject()

    def append(self, item: Any) -> None:
        """Pickles fill a list's subclass this way."""


def _tensor_itself(tensor: torch.Tensor, *_: Any) -> torch.Tensor:
    return tensor


def _view_of(storage: Any, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *_: Any) -> torch.Tensor:
    return torch._utils._rebuild_tensor(storage, offset, size, stride)


# All that a pickle can reach. torch itself resolves the storage types, to mere names.
_ALLOWED: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("torch._utils", "_rebuild_tensor"): _view_of,
    ("torch._utils", "_rebuild_tensor_v2"): _view_of,
    ("torch._utils", "_rebuild_parameter"): _tensor_itself,
    ("torch._utils", "_rebuild_parameter_with_state"): _tensor_itself,
}


class _TensorsOnlyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = _ALLOWED.get((module, name))
        if allowed is None:
            return type("InertObject", (InertObject,), {})  # a new one, since a pickle can set attributes on it
        if isinstance(allowed, type):
            return allowed
        return lambda *arguments: allowed(*arguments)


def load_foreign(path: Path) -> Any:
    """The checkpoint's dicts, lists, plain values and tensors. Any other object in it comes back as an inert one."""
    restricted: Any = types.ModuleType("restricted_pickle")
    restricted.Unpickler = _TensorsOnlyUnpickler
    restricted.load = lambda file, **options: _TensorsOnlyUnpickler(file, **options).load()
    with path.open("rb") as file, warnings.catch_warnings():
        check_archive(path)
        _refuse_code_archives(path)
        warnings.simplefilter("ignore")  # of old formats, about which the user can do nothing
        try:
            return torch.load(file, map_location="cpu", pickle_module=restricted, weights_only=False)
        except (*UNREADABLE, TypeError, AttributeError, AssertionError) as error:
            raise UserError(f"{path} is cut off, or is not a PyTorch checkpoint (a saved web page?).") from error


def _refuse_code_archives(path: Path) -> None:
    """`torch.load` hands TorchScript to its own loader, and unpacks the oldest format, a tar file, by itself."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            holds_code = any(name.lower().endswith("constants.pkl") for name in archive.namelist())
    else:
        holds_code = tarfile.is_tarfile(path)
    if holds_code:
        raise UserError(f"{path} is TorchScript or a tar archive, which may hold code. Save the model's state_dict().")
