"""A RobustBench submission that works without this package."""

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ams_adapters.networks import ModelSpec
from ams_adapters.robustbench.leaderboard import CIFAR10_TEST_FINGERPRINT, STANDARD_RADII
from ams_adapters.weights.ours import Weights
from ams_addon.attacks.threat import format_radius
from ams_addon.contract.errors import UserError
from ams_addon.evaluation.result import fingerprints
from ams_addon.networks.catalogue import WIDE_NAME
from ams_addon.storage.files import write_file
from ams_addon.storage.provenance import Lineage
from ams_bench.runs.current import TodaysFiles
from ams_bench.runs.folder import Run
from ams_bench.runs.lineage import lineage_of
from ams_bench.runs.results import OVERLAP_THAT_BARS_RANKING, Result
from ams_bench.runs.sources import DataSource
from ams_bench.shipping.package import write_checked_package

_ARCHITECTURES = {"preactresnet18": "PreActResNet-18", "resnet18": "ResNet-18", "vgg16": "VGG-16"}


def export_submission(run: Run, out: Path, name: str, checkpoint: str, citation: Mapping[str, str]) -> Path:
    """Write `model_info/DATA/NORM/NAME.json` and the package `NAME/` under `out`. Returns the JSON's path.

    `NAME.md` beside the package has the answers for RobustBench's issue form.
    """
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
    form_path = out / f"{name}.md"
    for path in (out / name, info_path, form_path):
        if path.exists():
            raise UserError(f"{path} exists already. Move it away, or choose another --out.")
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out, prefix=".ams-") as scratch:  # the package appears whole, or not at all
        write_checked_package(Path(scratch), name, weights, result.columns).rename(out / name)
    info = {**citation, **_figures(result, weights.spec, current.lineages[checkpoint])}
    write_file(info_path, json.dumps(info, indent=2) + "\n")
    write_file(form_path, _issue_form(name, info, result.evaluation.norm))
    return info_path


def check_submission(run: Run, name: str, checkpoint: str) -> str:
    """Try the package, and say what else stands between the run and a submission. Nothing is kept."""
    check_entry_name(name)
    weights = run.weights(checkpoint)
    weights.check_classifies(run.folder)
    with tempfile.TemporaryDirectory() as scratch:
        write_checked_package(Path(scratch), name, weights)
    return f"The package loads without ams-addon, and gives the model's logits. {_what_is_left(run, weights)}"


def _what_is_left(run: Run, weights: Weights) -> str:
    source = DataSource.of(run.config)
    dataset = source.load(test_only=True) if source.is_at_hand else None
    if dataset is None or dataset.test is None:
        return f"Its test set is not at hand, in {source}: evaluate it with --data."
    is_cifar10 = fingerprints(*dataset.test.read())[0] == CIFAR10_TEST_FINGERPRINT
    radius = STANDARD_RADII.get(("cifar10" if is_cifar10 else str(dataset.name), run.config.norm))
    seen = lineage_of(weights, run).has_seen(dataset.test.ids())
    if radius is None:
        return f"But RobustBench has no {run.config.norm} leaderboard for {source}."
    if seen.mean() > OVERLAP_THAT_BARS_RANKING:
        return f"But it was trained or selected on {seen.sum():,} of the test images, so it cannot be submitted."
    return f"Next: ams eval {run.folder} --attacks autoattack --eps {format_radius(radius)}"


def check_entry_name(name: str) -> None:
    """Refuse a name that RobustBench would."""
    if not re.fullmatch(r"[A-Z][A-Za-z]*\d{4}\w*", name, re.ASCII):
        raise UserError(
            f"RobustBench names an entry <Author><Year><FirstWordOfTitle>, as in Doe2027Stage, not {name!r}."
        )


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
        "architecture": architecture_name(spec.name),
        "eps": format_radius(result.evaluation.eps),
        "clean_acc": f"{100 * accuracy['clean']:.2f}",
        "reported": f"{100 * result.evaluation.worst_case:.2f}",
        "autoattack_acc": f"{100 * accuracy['autoattack']:.2f}",
        "footnote": " ".join(text for text, applies in notes.items() if applies),
        "unreliable": bool(result.evaluation.findings),
    }


def architecture_name(model: str) -> str:
    """A network's name as the leaderboard spells it."""
    wide = WIDE_NAME.fullmatch(model)
    if wide:
        return f"WideResNet-{wide['depth']}-{wide['width']}"
    return _ARCHITECTURES.get(model.removesuffix("-swish"), model)


def _issue_form(name: str, info: Mapping[str, Any], norm: str) -> str:
    sections = {
        "# Paper Information": {"Paper Title": info["name"], "Paper URL": info["link"], "Authors": info["authors"]},
        "# Leaderboard Claim(s)\n\n## Model 1": {
            "Architecture": info["architecture"],
            "Dataset": info["dataset"],
            "Threat Model": norm,
            "eps": info["eps"],
            "Clean accuracy": info["clean_acc"],
            "Robust accuracy": info["reported"],
            "Additional data": str(info["additional_data"]).lower(),
            "Evaluation method": f"standard AutoAttack, which left {info['autoattack_acc']}. {info['footnote']}",
            "Checkpoint and code": f"(a link to the folder {name})",
        },
    }
    lines = [f"Title: [New Model] {name}"]
    for heading, answers in sections.items():
        lines += ["", heading, "", *(f"- **{field}**: {answer}".rstrip() for field, answer in answers.items())]
    return "\n".join(lines) + "\n"
