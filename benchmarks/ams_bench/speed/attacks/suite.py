"""Our evaluation against stock pyautoattack. These need a robust model, since broken images cost nothing more."""

from collections.abc import Iterator

from ams_adapters.datasets import Dataset
from ams_adapters.weights.ours import Weights
from ams_addon.attacks import ThreatModel
from ams_addon.contract.inputs import as_floats
from ams_addon.methods import PGDAT
from ams_bench.output.progress import without_notices
from ams_bench.recipes.assembly import build_trainer
from ams_bench.recipes.pieces import compose
from ams_bench.recipes.schema import make_config
from ams_bench.runs.folder import Run
from ams_bench.runs.sources import DataSource
from ams_bench.speed.attacks.contest import RIVAL, STOCK, hold_contest
from ams_bench.speed.race import Speedup, Timing, Workload
from ams_bench.training.inputs import gather_inputs

_TITLES = {"autoattack": "standard AutoAttack", "fast": 'the attack "fast"'}


def evaluations(workload: Workload) -> Iterator[Speedup]:
    """Our AutoAttack and `fast`, each with the number of images that it left robust."""
    weights, dataset, threat = _robust_model(workload)
    device = workload.device
    x, y = dataset.test_set(workload.images or (500 if device.type == "cuda" else 100)).read()
    names = [STOCK, RIVAL, *_TITLES]
    entries = hold_contest(names, weights.build().to(device), as_floats(x).to(device), y.to(device), threat, turns=2)
    for name, against in (("autoattack", STOCK), ("fast", STOCK), ("fast", RIVAL)):
        if against in entries:
            ours = entries[name]
            theirs = entries[against]
            note = f"{ours.robust} against {theirs.robust} of {len(x)} images robust"
            if device.type != "cuda":  # a replayed pass goes uncounted
                note += f"; {ours.passes / len(x):.0f} against {theirs.passes / len(x):.0f} passes an image"
            yield Speedup(_TITLES[name], Timing(ours.seconds), against, Timing(theirs.seconds), note)


def _robust_model(workload: Workload) -> tuple[Weights, Dataset, ThreatModel]:
    """The workload's run, or else a model that is trained now, on enlarged digits."""
    if workload.run is not None:
        run = Run.open(workload.run)
        dataset = DataSource.of(run.config).load(test_only=True).with_classes(run.record.classes)
        return run.weights("best"), dataset, run.config.threat
    model = workload.model if workload.device.type == "cuda" else "small"
    config = make_config(compose(f"digits-{PGDAT.key}") | {"model": model, "image_size": 32, "epochs": 8, "eps": 0.15})
    with without_notices():
        dataset = DataSource.of(config).load()
    trainer, spec = build_trainer(config, gather_inputs(config, dataset).inputs, workload.device)
    trainer.fit()
    return Weights(trainer.best_state, spec), dataset, config.threat
