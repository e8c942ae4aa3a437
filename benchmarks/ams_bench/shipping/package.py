"""A model as a Python package that needs none of our code: its weights, a loader, and its network's source files."""

import subprocess
import sys
from importlib import resources
from pathlib import Path

import torch
from torch import Tensor

from ams_adapters.networks import ModelSpec
from ams_adapters.weights.ours import Weights
from ams_addon.contract.errors import UserError
from ams_addon.networks.wrapped import Reordered, Wrapped
from ams_addon.storage.files import load_tensors, save_tensors, write_file
from ams_bench.shipping.portable import check_same_logits, random_inputs

_LOADER = '''"""{name}: `load_model()` takes images in [0, 1] and returns logits."""

from pathlib import Path

import torch

from .networks import base, catalogue, wrapped


def load_model():
    {build}
    model.load_state_dict(torch.load(Path(__file__).with_name("{name}.pt"), weights_only=True))
    return {returned}.eval()
'''
_TRIAL = """
import importlib, sys, torch
sys.modules.update(ams_addon=None, ams_adapters=None, ams_bench=None)
folder, name = sys.argv[1:]
sys.path.insert(0, folder)
with torch.no_grad():
    torch.save(importlib.import_module(name).load_model()(torch.load(f"{folder}/x.pt")), f"{folder}/logits.pt")
"""


def write_checked_package(scratch: Path, name: str, weights: Weights, columns: list[int] | None = None) -> Path:
    """The package `scratch/name`, once another process without our code has got the model's logits from it.

    `columns` put its logits in another order.
    """
    model = weights.build() if columns is None else Reordered(weights.build(), columns)
    package = scratch / name
    for file in (resources.files("ams_addon") / "networks").iterdir():
        if file.name.endswith(".py"):
            write_file(package / "networks" / file.name, file.read_bytes())
    spec = weights.spec
    build = _building_lines(spec, package)
    if spec.mean is not None and (spec.is_wrapped or spec.origin == "ours"):
        build.append(f"model.normalise = base.Normalise({spec.mean}, {spec.std})")
    returned = "model" if columns is None else f"wrapped.Reordered(model, {columns})"
    write_file(package / "__init__.py", _LOADER.format(name=name, build="\n    ".join(build), returned=returned))
    save_tensors(dict(weights.state), package / f"{name}.pt")

    x = random_inputs(weights, 4)
    with torch.no_grad():
        check_same_logits(_logits_elsewhere(package, x), Wrapped(model)(x))
    return package


def _building_lines(spec: ModelSpec, package: Path) -> list[str]:
    """The loader's lines that make `model`. The files that they import are copied into the package."""
    adapters = resources.files("ams_adapters")
    if spec.origin == "timm":
        write_file(package / "stems.py", (adapters / "timm" / "stems.py").read_bytes())
        arguments = f"{spec.timm_name!r}, {spec.classes}, {spec.image_size}, {spec.stem or 'small'!r}"
        built = f"wrapped.TimmClassifier(*build_timm({arguments}, in_chans={spec.channels}), {spec.channels})"
        return ["from .stems import build_timm", f"model = {built}"]
    if spec.origin == "huggingface":
        write_file(package / "huggingface.py", (adapters / "huggingface.py").read_bytes())
        built = f"build_huggingface({spec.name.removeprefix('hf/')!r}, {spec.classes}, {spec.image_size})"
        return ["from .huggingface import build_huggingface", f"model = wrapped.Wrapped(*{built})"]
    if spec.code is not None:
        module, _, function = spec.code.name.rpartition(":")
        if spec.code.source is not None:
            write_file(package / "source.py", spec.code.source)
            module = ".source"
        built = f"wrapped.call_builder({function}, {spec.classes})"
        return [
            f"from {module} import {function}",
            f"model = {f'wrapped.Wrapped({built})' if spec.is_wrapped else built}",
        ]
    return [f"model = catalogue.build_network({spec.name!r}, {spec.classes}, {spec.channels}, {spec.image_size})"]


def _logits_elsewhere(package: Path, x: Tensor) -> Tensor:
    scratch = package.parent
    save_tensors(x, scratch / "x.pt")
    command = [sys.executable, "-B", "-c", _TRIAL, str(scratch.absolute()), package.name]
    trial = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
    if trial.returncode:
        reason = trial.stderr.strip().rpartition("\n")[2]
        raise UserError(f"The package does not work by itself ({reason}). A model's own code must be all in one file.")
    return load_tensors(scratch / "logits.pt")
