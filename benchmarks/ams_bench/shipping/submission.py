"""A RobustBench submission that works without this package."""

import json
import re
import tempfile
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from ams_adapters.networks import ModelSpec
from ams_adapters.weights.ours import Weights
from ams_addon.attacks.threat import format_radius
from ams_addon.contract.errors import UserError
from ams_addon.storage.files import save_tensors, write_file
from ams_addon.storage.provenance import Lineage
from ams_bench.runs.current import TodaysFiles
from ams_bench.runs.folder import Run
from ams_bench.runs.results import Result

_LOADER = '''"""{name}: `load_model()` takes images in [0, 1] and returns logits."""

from pathlib import Path

import torch

from .networks.base import Normalise
{imports}


def load_model():
    {build}
    model.load_state_dict(torch.load(Path(__file__).with_name("{name}.pt"), weights_only=True))
    return {returned}.eval()
'''


def export_submission(run: Run, out: Path, name: str, checkpoint: str, citation: Mapping[str, str]) -> Path:
    """Write `model_info/DATA/NORM/NAME.json` and the package `NAME/` under `out`. Returns the JSON's path."""
    check_entry_name(name)
    weights = run.weights(checkpoint)
    if not run.finished:
        raise UserError(f"{run.name} is unfinished. Finish `ams train`, and evaluate it again.")
    current = TodaysFiles().results_of(run)
    results = [result for result in current.results if result.checkpoint == checkpoint]
    if not results:
        raise UserError(f"The {checkpoint} checkpoint of {run.name} has no evaluation. Run: ams eval {run.folder}")
    result = next((each for each in results if each.departure_from_protocol() is None), None)
    if result is None:
        raise UserError(f"The evaluation of {run.name} cannot be submitted: {results[0].departure_from_protocol()}.")

    info_path = out / "model_info" / str(result.dataset) / result.evaluation.norm / f"{name}.json"
    for path in (out / name, info_path):
        if path.exists():
            raise UserError(f"{path} exists already. Move it away, or choose another --out.")
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out, prefix=".ams-") as scratch:  # the package appears whole, or not at all
        write_package(Path(scratch) / name, weights, result.columns).rename(out / name)
    info = {**citation, **_figures(result, weights.spec, current.lineages[checkpoint])}
    write_file(info_path, json.dumps(info, indent=2) + "\n")
    return info_path


def check_entry_name(name: str) -> None:
    """Refuse a name that RobustBench would."""
    if not re.fullmatch(r"[A-Z][A-Za-z]*\d{4}\w*", name, re.ASCII):
        raise UserError(
            f"RobustBench names an entry <Author><Year><FirstWordOfTitle>, as in Doe2027Stage, not {name!r}."
        )


def write_package(package: Path, weights: Weights, columns: list[int] | None = None) -> Path:
    """Write the weights, a loader, and the network's source files just as they are. `columns` reorder its logits."""
    spec = weights.spec
    for file in (resources.files("ams_addon") / "networks").iterdir():
        if file.name.endswith(".py"):
            write_file(package / "networks" / file.name, file.read_bytes())
    if spec.timm_name is None:
        imports = ["from .networks.catalogue import build_network"]
        build = [f"model = build_network({spec.name!r}, {spec.classes}, {spec.channels}, {spec.image_size})"]
    else:
        write_file(package / "stems.py", (resources.files("ams_adapters") / "timm" / "stems.py").read_bytes())
        imports = ["from .networks.wrapped import TimmClassifier", "from .stems import build_timm"]
        arguments = f"{spec.timm_name!r}, {spec.classes}, {spec.image_size}, {spec.stem or 'small'!r}"
        build = [f"model = TimmClassifier(*build_timm({arguments}, in_chans={spec.channels}), {spec.channels})"]
    if spec.mean is not None:
        build.append(f"model.normalise = Normalise({spec.mean}, {spec.std})")
    if columns is not None:
        imports.append("from .networks.wrapped import Reordered")
    returned = "model" if columns is None else f"Reordered(model, {columns})"
    loader = _LOADER.format(
        name=package.name, returned=returned, imports="\n".join(imports), build="\n    ".join(build)
    )
    write_file(package / "__init__.py", loader)
    save_tensors(dict(weights.state), package / f"{package.name}.pt")
    return package


def _figures(result: Result, spec: ModelSpec, lineage: Lineage) -> dict[str, Any]:
    accuracy = result.evaluation.accuracy
    notes = {
        "It uses synthetic images in training.": lineage.generated,
        "A checkpoint was selected on the test set.": lineage.selected_on_test,
        "What it was trained on is not wholly known: check additional_data.": not lineage.complete,
    }
    return {
        "additional_data": lineage.outside_data,
        "number_forward_passes": 1,
        "dataset": result.dataset,
        "architecture": spec.name,
        "eps": format_radius(result.evaluation.eps),
        "clean_acc": f"{100 * accuracy['clean']:.2f}",
        "reported": f"{100 * result.evaluation.worst_case:.2f}",
        "autoattack_acc": f"{100 * accuracy['autoattack']:.2f}",
        "footnote": " ".join(text for text, applies in notes.items() if applies),
    }
