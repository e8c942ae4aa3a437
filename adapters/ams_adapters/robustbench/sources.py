"""What `evaluate` takes as a model and as data."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ams_adapters.robustbench.release import load_zoo_model
from ams_addon.contract.errors import UserError
from ams_addon.contract.inputs import unpack_item
from ams_addon.contract.labels import class_indices
from ams_addon.isolation import forked_randomness
from ams_addon.modules import unwrap
from ams_addon.runtime.hardware import default_device

ModelSource = nn.Module | str | Path
DataSource = tuple[Any, Any] | Iterable[Any] | Dataset

_SAMPLES_READ_AT_ONCE = 256


def is_zoo_name(path: Path) -> bool:
    """Whether this reads like an entry of RobustBench's zoo, such as Wang2023Better_WRN-28-10, and is not a file."""
    return not path.exists() and len(path.parts) == 1 and not path.suffix and path.name[:1].isupper()


def load_source(source: ModelSource, threat: str = "Linf", dataset: str = "cifar10") -> nn.Module:
    """A module as it is; a run's best checkpoint; a weights file; or a name in RobustBench's zoo."""
    if not isinstance(source, str | Path):
        return unwrap(source)
    if is_zoo_name(Path(source)):
        model = load_zoo_model(str(source), dataset, threat)
    else:
        from ams_adapters.weights import load_model  # safetensors is optional

        model = load_model(source)
    return model.to(default_device())


def read_data(data: Any) -> tuple[Tensor, Tensor]:
    """All the inputs and their class indices, from a pair of arrays, a DataLoader or a Dataset."""
    is_pair = isinstance(data, tuple | list) and len(data) == 2 and isinstance(data[0], Tensor | np.ndarray)
    if is_pair:
        x = data[0].detach() if isinstance(data[0], Tensor) else torch.from_numpy(np.array(data[0]))
        y = class_indices(data[1])
    else:
        x, y = _read_batches(DataLoader(data, _SAMPLES_READ_AT_ONCE) if isinstance(data, Dataset) else data)
    if len(x) != len(y) or not len(y):
        raise UserError(f"There are {len(x)} images and {len(y)} labels.")
    if x.ndim < 2:
        raise UserError(f"The inputs must be [samples, ...], not {tuple(x.shape)}.")
    with torch.inference_mode(mode=False):
        return x.clone() if x.is_inference() else x, y.clone()


def _read_batches(batches: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(batches, Iterable) or isinstance(batches, str | Tensor | np.ndarray):
        raise UserError(f"The data must be (x, y), a DataLoader or a Dataset, not a {type(batches).__name__}.")
    inputs = []
    labels = []
    with forked_randomness(0):  # a shuffled loader then gives every model the same order
        for item in batches:
            x, y, _ = unpack_item(item)
            if y is None:
                raise UserError("The batches have no labels.")
            inputs.append(x.detach().to("cpu", copy=True))  # a worker's tensors each hold a file open
            labels.append(class_indices(y).cpu())
    if len({x.shape[1:] for x in inputs}) != 1:
        raise UserError("The data are empty, or their batches differ in shape.")
    return torch.cat(inputs), torch.cat(labels)
