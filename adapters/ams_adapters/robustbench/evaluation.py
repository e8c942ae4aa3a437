"""`evaluate`, and the curves that are made of several evaluations."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ams_adapters.robustbench.leaderboard import usual_radius
from ams_adapters.robustbench.sources import DataSource, ModelSource, load_source, read_data
from ams_addon.attacks.threat import UNIT_BOUNDS, Bounds, Radius, ThreatModel, parse_norm
from ams_addon.contract.errors import UserError
from ams_addon.contract.logits import Selector
from ams_addon.contract.options import Count, Natural, checked
from ams_addon.evaluation import masking
from ams_addon.evaluation.attacks import check_name, fast_attack, pgd_attack
from ams_addon.evaluation.evaluator import Attack, Evaluator, OnProgress
from ams_addon.evaluation.model import PreparedModel
from ams_addon.evaluation.result import Evaluation
from ams_addon.isolation import forked_randomness


def evaluate(
    model: ModelSource | PreparedModel,
    data: DataSource,
    norm: str = "Linf",
    eps: Radius | None = None,
    attacks: Sequence[str] = ("pgd20", "cw20", "autoattack"),
    *,
    bounds: Bounds | None = UNIT_BOUNDS,
    select: Selector = None,
    surrogate: ModelSource | None = None,
    seed: Natural = 0,
    batch_size: Count | None = None,
    device: torch.device | str | None = None,
    resume_from: str | Path | None = None,
    zoo_dataset: str = "cifar10",
    on_progress: OnProgress = lambda attack, done, total: None,
) -> Evaluation:
    """Clean and robust accuracy. Under `torch.distributed`, call it on every rank and they share the work.

    Args:
        model: a module, a run's folder, a weights file of ours, or a name in RobustBench's zoo for `zoo_dataset`.
        data: (inputs, labels), a DataLoader or a Dataset. Inputs are [samples, ...], floats or uint8 images.
        norm: "Linf" or "L2".
        eps: in the units of the inputs. By default RobustBench's: 8/255 for "Linf" and 0.5 for "L2". Under
            "Linf" it may be an array with a radius for each feature.
        attacks: any of "pgdN", "cwN", "autoattack", "fast", and with a `surrogate` "transfer-pgdN", "transfer-cwN".
        bounds: the lowest and the highest valid input, or None for no bounds.
        select: the index, key or function that finds the logits in the model's output.
        surrogate: the model on which transfer attacks are crafted, in any form that `model` takes.
        seed: of the attacks' random choices.
        batch_size: by default it suits the device and the inputs' size.
        device: by default the model's own.
        resume_from: a folder in which finished chunks are kept, and found again.
        zoo_dataset: "cifar10", "cifar100" or "imagenet".
        on_progress: hears an attack's name, the chunks done and their number.

    Raises:
        UserError: for inputs outside the bounds, a model that returns probabilities, or one that is random.

    Example:
        result = evaluate(model, test_loader, eps="8/255", attacks=["fast"])
        print(result.accuracy, result.findings)
    """
    if eps is None and bounds != UNIT_BOUNDS:
        raise UserError("The default radius is for inputs in [0, 1]. With other bounds, give eps.")
    threat = ThreatModel(norm, usual_radius(parse_norm(norm)) if eps is None else eps, bounds)
    names = _attack_names(attacks)
    with _prepared(
        model,
        data,
        threat.norm,
        select=select,
        surrogate=surrogate,
        seed=seed,
        batch_size=batch_size,
        device=device,
        resume_from=resume_from,
        zoo_dataset=zoo_dataset,
        on_progress=on_progress,
    ) as setup:
        return setup.evaluate(threat, names)


def radius_curve(
    model: ModelSource | PreparedModel,
    data: DataSource,
    norm: str,
    radii: Iterable[float],
    attack: str = "pgd20",
    **options: Any,
) -> dict[float, float]:
    """Robust accuracy by radius. An image broken at one radius stays broken at the larger ones.

    `options` are the keywords of `evaluate`.
    """
    bounds = options.pop("bounds", UNIT_BOUNDS)
    threats = sorted((ThreatModel(norm, radius, bounds) for radius in radii), key=lambda threat: threat.eps)
    names = _attack_names(attack)
    curve = {}
    with _prepared(model, data, parse_norm(norm), **options) as setup:
        survivors = np.ones(len(setup.y), bool)
        for threat in threats:
            survivors &= setup.evaluate(threat, names).survivors
            curve[threat.eps] = float(survivors.mean())
    return curve


def steps_curve(
    model: ModelSource | PreparedModel, data: DataSource, norm: str, eps: float, steps: Sequence[int], **options: Any
) -> dict[int, float]:
    """Robust accuracy by PGD's number of steps. It should level off. `options` are the keywords of `evaluate`."""
    accuracy = evaluate(model, data, norm, eps, [f"pgd{count}" for count in steps], **options).accuracy
    return {count: accuracy[f"pgd{count}"] for count in steps}


def _attack_names(attacks: Sequence[str]) -> list[str]:
    names = list(dict.fromkeys([attacks] if isinstance(attacks, str) else attacks))
    for name in names:
        check_name(name)
    return names


@dataclass
class _Setup:
    """The models and the data, prepared once for any number of threat models."""

    model: PreparedModel
    surrogate: PreparedModel | None
    x: Tensor
    y: Tensor
    options: dict[str, Any]

    def evaluate(self, threat: ThreatModel, names: list[str]) -> Evaluation:
        if self.x.dtype == torch.uint8 and threat.bounds != UNIT_BOUNDS:
            raise UserError("uint8 inputs are read as images in [0, 1]. For other bounds, give them as floats.")
        attacks = [self._attack(name, threat) for name in names]
        evaluator = Evaluator(self.model, self.x, self.y, threat, **self.options)
        result = evaluator.result
        for attack in attacks:
            evaluator.run(attack)
        masking.check_transfer(result)
        sign = masking.probe_survivors(evaluator)
        if sign is not None:
            result.findings.append(sign)
        for finding in result.findings:
            warnings.warn(f"Robust accuracy may be overstated. {finding}", stacklevel=3)
        return result

    def _attack(self, name: str, threat: ThreatModel) -> Attack:
        if name == "autoattack":
            from ams_adapters.robustbench.autoattack import autoattack  # only this attack needs pyautoattack

            return autoattack(self.model.classes, self.x.shape[1:])
        return fast_attack() if name == "fast" else pgd_attack(name, threat, self.surrogate)


@contextmanager
@checked
def _prepared(
    model: ModelSource | PreparedModel,
    data: DataSource,
    norm: str,
    *,
    select: Selector = None,
    surrogate: ModelSource | None = None,
    seed: Natural = 0,
    batch_size: Count | None = None,
    device: torch.device | str | None = None,
    resume_from: str | Path | None = None,
    zoo_dataset: str = "cifar10",
    on_progress: OnProgress = lambda attack, done, total: None,
) -> Iterator[_Setup]:
    x, y = read_data(data)
    with forked_randomness(seed), ExitStack() as stack:

        def prepare(source: ModelSource | PreparedModel, where: torch.device | str | None) -> PreparedModel:
            if isinstance(source, PreparedModel):
                return source
            module = load_source(source, norm, zoo_dataset)
            return stack.enter_context(PreparedModel(module, x, select=select, batch_size=batch_size, device=where))

        prepared = prepare(model, device)
        other = None if surrogate is None else prepare(surrogate, prepared.device)
        if other is not None and other.classes != prepared.classes:
            raise UserError(f"The surrogate has {other.classes} classes, and the model {prepared.classes}.")
        folder = None if resume_from is None else Path(resume_from)
        yield _Setup(prepared, other, x, y, {"seed": seed, "folder": folder, "on_progress": on_progress})
