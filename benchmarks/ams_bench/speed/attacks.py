"""Our evaluation against stock pyautoattack. These need a robust model, since broken images cost nothing more."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from ams_adapters.datasets import Dataset
from ams_adapters.robustbench import evaluate
from ams_adapters.weights.ours import Weights
from ams_addon.attacks import ThreatModel
from ams_addon.contract.inputs import as_floats
from ams_addon.isolation import forked_randomness
from ams_addon.methods import PGDAT
from ams_bench.output.progress import ProgressBar, without_notices
from ams_bench.recipes.assembly import build_trainer
from ams_bench.recipes.pieces import compose
from ams_bench.recipes.schema import make_config
from ams_bench.runs.folder import Run
from ams_bench.runs.sources import DataSource
from ams_bench.speed.race import Speedup, Timing, Workload, timed
from ams_bench.training.inputs import gather_inputs

_SLICES = 2  # the contenders take turns on slices of the images
_STOCK = "stock pyautoattack"
_OURS = {"autoattack": "standard AutoAttack", "fast": 'the attack "fast"'}


def evaluations(workload: Workload) -> Iterator[Speedup]:
    """Our AutoAttack and `fast`, each with the number of images that it left robust."""
    weights, dataset, threat = _robust_model(workload)
    model = weights.build().to(workload.device)
    x, y = dataset.test_set(workload.images or (500 if workload.device.type == "cuda" else 200)).read()
    slices = zip(as_floats(x).to(workload.device).chunk(_SLICES), y.to(workload.device).chunk(_SLICES), strict=True)
    torch.backends.cudnn.benchmark = False  # attacks shrink their batches as images fall
    robust: Counter[str] = Counter()
    seconds: dict[str, float] = defaultdict(float)

    def attack(name: str, images: Tensor, labels: Tensor) -> None:
        robust[name] += _count_robust(name, model, images, labels, threat)

    with ProgressBar("attacks") as bar:
        for turn, (images, labels) in enumerate(slices):
            bar.update(turn, _SLICES)
            for name in (_STOCK, *_OURS):
                seconds[name] += timed(partial(attack, name, images, labels), workload.device).seconds
    for name, title in _OURS.items():
        note = f"{robust[name]} against {robust[_STOCK]} of {len(x)} images robust"
        yield Speedup(title, Timing(seconds[name]), _STOCK, Timing(seconds[_STOCK]), note)


def _count_robust(attack: str, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel) -> int:
    if attack != _STOCK:
        return int(evaluate(model, (x, y), threat.norm, threat.eps, [attack]).survivors.sum())
    import pyautoattack

    with forked_randomness():
        suite = pyautoattack.AutoAttack(model, norm=threat.norm, eps=threat.eps, seed=0, device=x.device)
        return int((suite.run_standard_evaluation(x, y)[1] == y).sum())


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
