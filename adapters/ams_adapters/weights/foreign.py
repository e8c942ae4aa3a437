"""Fits other people's checkpoints into a network: the one place that knows of their keys and prefixes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ams_adapters.networks import ModelSpec, Stem
from ams_adapters.weights.ours import Weights, read_safetensors
from ams_adapters.weights.unpickling import load_foreign
from ams_addon.contract.errors import UserError, listed, unknown
from ams_addon.methods import AveragingPart
from ams_addon.networks.wrapped import TIMM_CLASSIFIER_MARK
from ams_addon.storage.checkpoint import WRITE_ONCE, Checkpoint
from ams_addon.storage.digest import state_digest

State = Mapping[str, Tensor]

_WRAPPERS = ("module", "_orig_mod")
_DEEPEST_NESTING = 3
_UNUSED_PREFIX = "sub_block1."  # TRADES's WideResNet carries a group of blocks that it never runs
_OPTIONAL_SUFFIX = "num_batches_tracked"  # old checkpoints lack it
_MEAN_NAMES = ("mu", "mean", "new_mean", "image_mean")
_STD_NAMES = ("sigma", "std", "new_std", "image_std")


def import_weights(path: Path, spec: ModelSpec, key: str | None = None) -> Weights:
    """The weights in someone else's file, under the names that the network of `spec` gives them.

    A set of weights is found at any depth of dicts, and under any prefix. Where the file holds several different ones
    that fit, `key` must say which. The result's spec has any normalisation that the file stores, and its stem.
    """
    spec = spec.with_code()
    states = dict(_find_states(_read(path)))
    if not states:
        raise UserError(f"{path} holds no state dict. If it is a whole pickled model, save its state_dict() instead.")
    if spec.origin == "huggingface" and not _fitting(states, _shapes(spec)):
        states = {place: spec.in_current_names(_tensors(state)) for place, state in states.items()}
    fitting = {stem: _fitting(states, _shapes(replace(spec, stem=stem))) for stem in _stems_to_try(spec)}
    stem = _choose_stem(path, spec, fitting, states)
    candidates = fitting[stem]
    if not candidates:
        raise UserError(f"{path} does not fit {spec.name}: {_misfit(states, _shapes(replace(spec, stem=stem)))}")

    place, prefix = candidates[_choose_candidate(path, states, candidates, key)]
    spec = replace(spec, stem=stem)
    own, others = _split(states[place], prefix, _shapes(spec))
    spec = _with_stored_normalisation(spec, others)
    ours = "net." if spec.is_wrapped else ""
    state = {ours + name: tensor.detach() for name, tensor in own.items()}
    return Weights(_with_counters(state, spec), spec)


def trainer_checkpoints(path: Path) -> list[str]:
    """The keys "best" and "final" if the file is a `Trainer`'s checkpoint, and else none."""
    return ["best", "final"] if path.name == "checkpoint.pt" and _is_trainers(load_foreign(path)) else []


def _is_trainers(content: Any) -> bool:
    return isinstance(content, dict) and {"history", "parts", "model", WRITE_ONCE} <= content.keys()


def _read(path: Path) -> Any:
    if path.suffix.lower() == ".safetensors":
        return read_safetensors(path)[0]
    if not trainer_checkpoints(path):
        return load_foreign(path)
    state = Checkpoint(path.parent).load() or {}
    final = state["parts"].get(AveragingPart.key, state)["model"]
    return {"best": next(iter(state[WRITE_ONCE].values()), final), "final": final}


def _find_states(content: Any, place: str = "", depth: int = 0) -> Iterator[tuple[str, State]]:
    """Each dict of tensors, by its dotted place in the file."""
    if not isinstance(content, Mapping) or depth > _DEEPEST_NESTING:
        return
    if any(isinstance(value, Tensor) for value in content.values()):
        yield place, content
    for key, value in content.items():
        yield from _find_states(value, f"{place}.{key}".lstrip("."), depth + 1)


def _tensors(state: State) -> dict[str, Tensor]:
    """Its tensors, with the parts of their names that DataParallel and `torch.compile` add taken out."""
    return {
        ".".join(part for part in str(name).split(".") if part not in _WRAPPERS): tensor
        for name, tensor in state.items()
        if isinstance(tensor, Tensor)
    }


def _shapes(spec: ModelSpec) -> dict[str, torch.Size]:
    """Of the network's tensors, by the names that they have without our wrapper."""
    model: Any = spec.skeleton()
    bare: nn.Module = model.net if spec.is_wrapped else model
    return {name: tensor.shape for name, tensor in bare.state_dict().items() if not name.endswith(_OPTIONAL_SUFFIX)}


def _prefixes(tensors: State, shapes: Mapping[str, torch.Size]) -> set[str]:
    first = next(iter(shapes))
    return {name.removesuffix(first) for name in tensors if name == first or name.endswith(f".{first}")}


def _split(state: State, prefix: str, shapes: Mapping[str, torch.Size]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The network's own tensors without `prefix`, and all the others."""
    own = {}
    others = {}
    for name, tensor in _tensors(state).items():
        bare = name.removeprefix(prefix)
        if name.startswith(prefix) and (bare in shapes or bare.endswith(_OPTIONAL_SUFFIX)):
            own[bare] = tensor
        else:
            others[name] = tensor
    return {name: tensor for name, tensor in own.items() if not name.startswith(_UNUSED_PREFIX)}, others


def _faults(state: State, prefix: str, shapes: Mapping[str, torch.Size]) -> list[str]:
    """Why the tensors under `prefix` are not exactly the network's."""
    own, others = _split(state, prefix, shapes)
    faults = [f"Missing key {name}" for name in shapes if name not in own]
    for name in shapes.keys() & own.keys():
        if own[name].shape != shapes[name]:
            faults.append(f"{name} is shaped {tuple(own[name].shape)}, not {tuple(shapes[name])}")
    for name in others:
        is_normalisation = name.rpartition(".")[2] in _MEAN_NAMES + _STD_NAMES
        if name.startswith(prefix) and not is_normalisation and not name.startswith(prefix + _UNUSED_PREFIX):
            faults.append(f"Unexpected key {name}")
    return sorted(faults)


def _fitting(states: Mapping[str, State], shapes: Mapping[str, torch.Size]) -> dict[str, tuple[str, str]]:
    """The place and the prefix of each set of weights that fits, by the name that a user would give it."""
    return {
        f"{place}.{prefix}".strip("."): (place, prefix)
        for place, state in states.items()
        for prefix in sorted(_prefixes(_tensors(state), shapes))
        if not _faults(state, prefix, shapes)
    }


def _misfit(states: Mapping[str, State], shapes: Mapping[str, torch.Size]) -> str:
    attempts = [
        _faults(state, prefix, shapes)
        for state in states.values()
        for prefix in {"", *_prefixes(_tensors(state), shapes)}
    ]
    nearest = min(attempts, key=len)
    return listed(nearest, most=3)


def _stems_to_try(spec: ModelSpec) -> list[Stem | None]:
    if spec.timm_name is None or spec.stem is not None:
        return [spec.stem]
    return ["stock", "sized", "small"]


def _choose_stem(
    path: Path,
    spec: ModelSpec,
    fitting: Mapping[Stem | None, Mapping[str, tuple[str, str]]],
    states: Mapping[str, State],
) -> Stem | None:
    """A stride is not among the weights, so stock weights may load into our stem and give another network."""
    fits = [stem for stem, candidates in fitting.items() if candidates]
    if "small" not in fits or len(fitting) == 1:
        return (fits or list(fitting))[0]
    place, prefix = next(iter(fitting["small"].values()))
    marks = getattr(states[place], "_metadata", {}).values()
    if any(mark.get("version") == TIMM_CLASSIFIER_MARK for mark in marks):
        return "small"
    may_be_ours = prefix == "net." and place == ""
    if fits == ["small"] and (may_be_ours or any(name.endswith("pos_embed") for name in states[place])):
        return "small"
    if fits != ["small"] and not may_be_ours:
        return fits[0]
    raise UserError(
        f"{path} does not say whether its {spec.name} has the strides of create_model's stem for small images. "
        'Say so with --stem small or --stem stock; in Python, ModelSpec(..., stem="small").'
    )


def _choose_candidate(
    path: Path, states: Mapping[str, State], candidates: Mapping[str, tuple[str, str]], key: str | None
) -> str:
    if key is not None:
        if key in candidates:
            return key
        matching = [name for name in candidates if key in name.split(".") or name.startswith(f"{key}.")]
        if not matching:
            raise unknown("set of weights", key, candidates)
        candidates = {name: candidates[name] for name in matching}

    def content(name: str) -> str:
        place, prefix = candidates[name]
        tensors = _tensors(states[place]).items()
        return state_digest({each.removeprefix(prefix): tensor for each, tensor in tensors if each.startswith(prefix)})

    if len(candidates) > 1 and len(set(map(content, candidates))) > 1:
        raise UserError(
            f"{path} holds several sets of weights ({', '.join(candidates)}). Choose one with --key; in Python, key=."
        )
    return next(iter(candidates))


def _with_stored_normalisation(spec: ModelSpec, others: State) -> ModelSpec:
    """RobustBench's and MadryLab's checkpoints keep the model's normalisation beside its weights."""

    def stored(names: tuple[str, ...]) -> tuple[float, ...] | None:
        found = (tensor for name, tensor in others.items() if name.rpartition(".")[2] in names)
        return next((tuple(tensor.flatten().tolist()) for tensor in found if tensor.numel() == spec.channels), None)

    mean = stored(_MEAN_NAMES)
    std = stored(_STD_NAMES)
    return replace(spec, mean=mean, std=std) if mean and std else spec


def _with_counters(state: dict[str, Tensor], spec: ModelSpec) -> dict[str, Tensor]:
    names = spec.skeleton().state_dict()
    return {name: state.get(name, torch.tensor(0)) for name in names}
