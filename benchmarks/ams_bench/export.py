"""`ams export`: a RobustBench submission that works without this package."""

import json
import re
from dataclasses import asdict
from importlib import resources
from pathlib import Path

from ams_adapters.weights import read_weights
from ams_addon.attacks.threat import format_radius
from ams_addon.training.checkpoint import save_tensors
from ams_bench.leaderboard import why_not_comparable
from ams_bench.results import stored_results
from ams_bench.runs import Run, write_text

_LOADER = '''"""{name}: `load_model()` takes images in [0, 1] and returns logits."""

from pathlib import Path

import torch

from {name}.networks import ModelSpec


def load_model():
    model = ModelSpec(**{spec!r}).build()
    model.load_state_dict(torch.load(Path(__file__).with_name("{name}.pt"), weights_only=True))
    return model.eval()
'''


def export(run: Run, out: Path, name: str, checkpoint: str, citation: dict[str, str]) -> Path:
    """Writes `model_info/DATA/NORM/NAME.json` and the package `NAME/`. Returns the JSON's path."""
    if not re.fullmatch(r"[A-Z][A-Za-z]*\d{4}\w*", name, re.ASCII):
        raise ValueError(
            f"RobustBench names an entry <Author><Year><FirstWordOfTitle>, as in Doe2027Stage, not {name!r}."
        )
    results = [result for result in stored_results(run) if result.checkpoint == checkpoint]
    if not results:
        raise ValueError(f"The {checkpoint} checkpoint of {run.name} has no evaluation. Run: ams eval {run.folder}")
    faults = [why_not_comparable(result.evaluation, result.dataset) for result in results]
    if None not in faults:
        raise ValueError(f"The evaluation of {run.name} cannot be submitted: {faults[0]}.")
    if (out / name).exists():
        raise FileExistsError(f"{out / name} exists already. Choose another --out.")
    result, config = results[faults.index(None)], run.config
    state, spec, _ = read_weights(run.weights(checkpoint))
    assert spec is not None

    sources = resources.files("ams_adapters")
    modules = [f"networks/{file.name}" for file in (sources / "networks").iterdir() if file.name.endswith(".py")]
    for module in [*modules, "suggest.py", *(["timm.py", "extras.py"] if spec.timm_name else [])]:
        write_text(out / name / module, (sources / module).read_text(encoding="utf-8").replace("ams_adapters", name))
    write_text(out / name / "__init__.py", _LOADER.format(name=name, spec=asdict(spec)))
    save_tensors(state, out / name / f"{name}.pt")

    evaluation = result.evaluation
    ancestors = [config, *([Run(config.init).config] if config.init and (config.init / "run.json").exists() else [])]
    other_data = config.init is not None and (
        len(ancestors) == 1 or Run(config.init).record["fingerprint"] != run.record["fingerprint"]
    )
    outside_labels = any(each.method == "advcl" and each.pseudo_labels.source != "simclr" for each in ancestors)
    notes = [
        "It uses synthetic images in training." if config.generated else "",
        "The checkpoint was selected on the test set." if config.select == "test" and checkpoint == "best" else "",
    ]
    info = citation | {
        "additional_data": other_data or outside_labels or any(each.pretrained for each in ancestors),
        "number_forward_passes": 1,
        "dataset": result.dataset,
        "architecture": spec.name,
        "eps": format_radius(evaluation.eps),
        "clean_acc": f"{100 * evaluation.accuracy['clean']:.2f}",
        "reported": f"{100 * evaluation.accuracy['autoattack']:.2f}",
        "autoattack_acc": f"{100 * evaluation.accuracy['autoattack']:.2f}",
        "footnote": " ".join(filter(None, notes)),
    }
    path = out / "model_info" / str(result.dataset) / evaluation.norm / f"{name}.json"
    write_text(path, json.dumps(info, indent=2) + "\n")
    return path
