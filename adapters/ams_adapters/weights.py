"""Weight files: ours, which describe their own network, and other people's. None is ever unpickled freely."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ams_adapters.extras import needs_extra
from ams_adapters.networks import ModelSpec
from ams_adapters.networks.base import Normalise
from ams_addon.training.checkpoint import atomic_write, check_version, load_tensors

with needs_extra("eval"):
    import safetensors
    import safetensors.torch

WEIGHTS_VERSION = 1
_METADATA_KEY = "ams-addon"
_WRAPPER_PARTS = ("module", "_orig_mod")


def save_weights(path: Path, state: Mapping[str, Tensor], spec: ModelSpec, *, trained_head: bool = True) -> None:
    header = {"version": WEIGHTS_VERSION, "spec": asdict(spec), "trained_head": trained_head}
    tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in state.items()}
    with atomic_write(path) as file:
        file.write(safetensors.torch.save(tensors, {_METADATA_KEY: json.dumps(header)}))


def read_weights(path: Path) -> tuple[dict[str, Tensor], ModelSpec | None, bool]:
    """The state dict; the network, if the file says; and whether its last layer was trained."""
    if path.suffix.lower() != ".safetensors":
        return _without_wrappers(_find_state(load_tensors(path), path)), None, True
    try:
        with safetensors.safe_open(path, "pt") as file:
            state = _without_wrappers({name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
            metadata = (file.metadata() or {}).get(_METADATA_KEY)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut off, or is not a safetensors file (a saved web page?): {error}") from error
    if metadata is None:
        return state, None, True
    header = json.loads(metadata)
    check_version(header.get("version"), WEIGHTS_VERSION, path)
    spec: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in header["spec"].items()
    }
    return state, ModelSpec(**spec), header["trained_head"]


def load_model(path: str | Path, spec: ModelSpec | None = None) -> nn.Module:
    """The classifier in a weights file, in eval mode. A file that we did not write needs `spec`."""
    state, stored_spec, trained_head = read_weights(Path(path))
    if not trained_head:
        raise ValueError(f"{path} is a pre-trained encoder with no classifier. Fine-tune it first.")
    if (spec := stored_spec or spec) is None:
        raise ValueError(f"{path} does not say which network it is for. Name one: --model, or a ModelSpec in Python.")
    model = spec.build()
    if "mu" in state and "sigma" in state:  # some of RobustBench's checkpoints store their normalisation
        model.normalise = Normalise(state.pop("mu").flatten().tolist(), state.pop("sigma").flatten().tolist())
    load_strictly(model, state, f"{path} does not fit {spec.name}")
    return model.eval()


def load_strictly(model: nn.Module, state: Mapping[str, Tensor], failure: str) -> None:
    # TRADES's WideResNet carries a group of blocks that it never runs.
    state = {name: tensor for name, tensor in state.items() if not name.startswith("sub_block1.")}
    wanted = model.state_dict().keys()
    for added, removed in (("net.", ""), ("", "model."), ("", "0.")):  # timm's own file; Lightning; nn.Sequential
        renamed = {added + name.removeprefix(removed): tensor for name, tensor in state.items()}
        if len(renamed.keys() & wanted) > len(state.keys() & wanted) and len(renamed) == len(state):
            state = renamed
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"{failure}: {' '.join(str(error).split()[5:])[:300]}") from None


def _is_state(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(isinstance(item, Tensor) for item in value.values())


def _find_state(content: Any, path: Path) -> Mapping[str, Tensor]:
    if _is_state(content):
        return content
    found = [key for key, value in content.items() if _is_state(value)] if isinstance(content, Mapping) else []
    if len(found) > 1:
        raise ValueError(f"{path} holds several sets of weights ({', '.join(map(str, found))}). Save the one you mean.")
    if not found:
        raise ValueError(f"{path} holds no state dict.")
    return content[found[0]]


def _without_wrappers(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {".".join(p for p in str(name).split(".") if p not in _WRAPPER_PARTS): v for name, v in state.items()}
