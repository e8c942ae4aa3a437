"""Our evaluation against stock pyautoattack. These need a robust model, since broken images cost nothing more."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ams_adapters.robustbench import evaluate
from ams_adapters.weights import load_model
from ams_addon.attacks import ThreatModel
from ams_addon.isolation import forked_randomness
from ams_addon.training.batches import as_floats
from ams_bench.assembly import Split, build_trainer
from ams_bench.config import make_config
from ams_bench.data import load_dataset
from ams_bench.progress import progress
from ams_bench.recipes import resolve
from ams_bench.runs import Run
from ams_bench.speed.race import Comparison, Timing, Workload, timed

_SLICES = 2  # the contenders take turns on slices of the images


def _subject(workload: Workload) -> tuple[nn.Module, Tensor, Tensor, ThreatModel]:
    gpu = workload.device.type == "cuda"
    if workload.run is not None:
        run = Run.open(workload.run)
        config, model = run.config, load_model(run.weights("best"))
        dataset = load_dataset(config.dataset, config.data, config.image_size)
    else:
        assignments = [f"model={workload.model if gpu else 'small'}", "image_size=32", "epochs=8", "eps=0.15"]
        config, dataset = make_config(resolve("digits-pgd", assignments)), load_dataset("digits", image_size=32)
        trainer, spec = build_trainer(config, dataset, Split.of(config, dataset), workload.device)
        trainer.fit()
        model = spec.build().eval()
        model.load_state_dict(trainer.best_state)
    x, y = dataset.test_set(workload.images or (500 if gpu else 200))
    return model.to(workload.device), as_floats(x).to(workload.device), y.to(workload.device), config.threat


def evaluations(workload: Workload) -> Iterator[Comparison]:
    import pyautoattack

    model, x, y, threat = _subject(workload)
    torch.backends.cudnn.benchmark = False  # attacks shrink their batches as images fall
    robust, seconds = (
        dict.fromkeys(("stock", "autoattack", "fast"), 0),
        dict.fromkeys(("stock", "autoattack", "fast"), 0.0),
    )

    def attack(name: str, images: Tensor, labels: Tensor) -> None:
        if name != "stock":
            robust[name] += int(evaluate(model, (images, labels), threat.norm, threat.eps, [name]).survivors.sum())
            return
        with forked_randomness():
            suite = pyautoattack.AutoAttack(model, norm=threat.norm, eps=threat.eps, seed=0, device=workload.device)
            robust[name] += int((suite.run_standard_evaluation(images, labels)[1] == labels).sum())

    with progress("attacks") as update:
        for turn, (images, labels) in enumerate(zip(x.chunk(_SLICES), y.chunk(_SLICES), strict=True)):
            update(turn, _SLICES)
            for name in seconds:
                seconds[name] += timed(lambda: attack(name, images, labels), workload.device)[0]  # noqa: B023
    for name, title in (("autoattack", "standard AutoAttack"), ("fast", 'the attack "fast"')):
        note = f"{robust[name]} against {robust['stock']} of {len(x)} images robust"
        yield Comparison(title, Timing(seconds[name], 0, 0), "stock pyautoattack", Timing(seconds["stock"], 0, 0), note)
