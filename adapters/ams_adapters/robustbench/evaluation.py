"""`evaluate`: runs attacks over a test set in resumable chunks, and counts only what it can verify."""

import hashlib
import logging
import math
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ams_adapters.robustbench import autoattack, masking
from ams_adapters.robustbench.result import Evaluation, Example, fingerprints
from ams_adapters.robustbench.subject import ModelSource, Subject, load_source, weights_digest
from ams_adapters.robustbench.suite import Attack, build_attack, check_name
from ams_addon import __version__
from ams_addon.attacks import ThreatModel
from ams_addon.attacks.pgd import cross_entropy, margin
from ams_addon.isolation import forked_randomness
from ams_addon.outputs import label_distribution
from ams_addon.training import ranks
from ams_addon.training.batches import as_floats
from ams_addon.training.checkpoint import load_tensors, save_tensors

logger = logging.getLogger("ams")
Progress = Callable[[str, float, int], None]
_BATCHES_PER_CHUNK = 2
_EXAMPLES = 8
_SURVIVORS_EXAMINED = 256


def evaluate(
    model: ModelSource,
    data: tuple[Any, Any],
    norm: str = "Linf",
    eps: float | str | None = None,
    attacks: Sequence[str] = ("pgd20", "cw20", "autoattack"),
    *,
    surrogate: ModelSource | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    device: torch.device | str | None = None,
    resume_from: str | Path | None = None,
    zoo_dataset: str = "cifar10",
    on_progress: Progress = lambda attack, done, total: None,
) -> Evaluation:
    """Clean and robust accuracy. Under `torch.distributed`, call it on every rank and they share the work.

    Args:
        model: a module, a run's folder, a weights file of ours, or a name in RobustBench's zoo for `zoo_dataset`.
        data: (images, labels). Images are N×C×H×W, uint8 or floats in [0, 1].
        eps: by default RobustBench's: 8/255 for "Linf" and 0.5 for "L2".
        attacks: any of "pgdN", "cwN", "autoattack", "fast", and with a `surrogate` "transfer-pgdN", "transfer-cwN".
        resume_from: a folder in which finished chunks are kept, and found again.

    Raises:
        ValueError: for normalised inputs, a model that returns probabilities, or one that is random.
    """
    threat = ThreatModel(norm, 0)
    threat = ThreatModel(norm, {"Linf": 8 / 255, "L2": 0.5}[threat.norm] if eps is None else eps)
    names = list(dict.fromkeys([attacks] if isinstance(attacks, str) else attacks))
    for name in names:
        check_name(name)
    x, y = (torch.as_tensor(values).detach() for values in data)
    if len(x) != len(y) or not len(x):
        raise ValueError(f"There are {len(x)} images and {len(y)} labels.")
    for chunk in x.split(1024):
        threat.check_inputs(as_floats(chunk))

    with ExitStack() as stack:
        stack.enter_context(forked_randomness(seed))

        def subject_of(source: ModelSource, where: torch.device | str | None) -> Subject:
            module = load_source(source, threat.norm, zoo_dataset)
            return stack.enter_context(Subject(module, as_floats(x[:8]), batch_size, where))

        subject = subject_of(model, device)
        other = None if surrogate is None else subject_of(surrogate, subject.device)
        suite = [build_attack(name, subject, other, threat) for name in names]
        y = label_distribution(y.cpu(), len(x), subject.classes, ignore_index=-(2**31), check=True).argmax(1)
        session = _Session(subject, other, threat, x, y, seed, resume_from, on_progress)
        for attack in suite:
            session.run(attack)
        session.look_for_masking()
    for finding in session.result.findings:
        warnings.warn(f"Robust accuracy may be overstated. {finding}", stacklevel=2)
    return session.result


def radius_curve(
    model: ModelSource, data: tuple[Any, Any], norm: str, radii: Iterable[float], attack: str = "pgd20", **options: Any
) -> dict[float, float]:
    """Robust accuracy by radius. An image broken at one radius stays broken at the larger ones."""
    curve, survivors = {}, np.ones(len(data[1]), bool)
    for radius in sorted(radii):
        survivors &= evaluate(model, data, norm, radius, [attack], **options).survivors
        curve[radius] = float(survivors.mean())
    return curve


def steps_curve(
    model: ModelSource, data: tuple[Any, Any], norm: str, eps: float, steps: Sequence[int], **options: Any
) -> dict[int, float]:
    """Robust accuracy by PGD's number of steps. It should level off."""
    accuracy = evaluate(model, data, norm, eps, [f"pgd{count}" for count in steps], **options).accuracy
    return {count: accuracy[f"pgd{count}"] for count in steps}


class _Session:
    def __init__(
        self,
        subject: Subject,
        surrogate: Subject | None,
        threat: ThreatModel,
        x: Tensor,
        y: Tensor,
        seed: int,
        resume_from: str | Path | None,
        on_progress: Progress,
    ) -> None:
        self.subject, self.surrogate, self.threat, self.x, self.y = subject, surrogate, threat, x, y
        self.folder, self.on_progress = None if resume_from is None else Path(resume_from), on_progress
        self.chunks = torch.arange(len(x)).split(_BATCHES_PER_CHUNK * subject.batch_size)
        self.result = Evaluation(threat.norm, threat.eps, seed, subject.classes, *fingerprints(x, y), y.tolist(), {})
        self.clean = torch.cat([subject.logits(self.take(rows)[0]).argmax(1).cpu() for rows in self.chunks]) == y
        self.result.correct["clean"] = self.clean.numpy()
        masking.dead_gradients(subject, *self.take(self.chunks[0][:2]), margin)  # raises if there are none at all

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return as_floats(self.x[rows].to(self.subject.device)).clamp(0, 1), self.y[rows].to(self.subject.device)

    def run(self, attack: Attack) -> None:
        folder, outcomes = self._folder_of(attack), {}
        mine = range(ranks.rank(), len(self.chunks), ranks.world_size())
        for done, number in enumerate(mine):
            path = folder and folder / f"{number}.pt"
            if path and path.exists():
                outcomes[number] = load_tensors(path)
                continue
            tick = partial(self._report_progress, attack.key, done, len(mine))
            outcomes[number] = self._attack_chunk(attack, number, tick)
            if path:
                save_tensors(outcomes[number], path)
        for share in ranks.gather_objects(outcomes):
            outcomes |= share
        ordered, result = [outcomes[number] for number in sorted(outcomes)], self.result
        result.correct[attack.key] = torch.cat([outcome["correct"] for outcome in ordered]).numpy()
        result.attacks[attack.key] = attack.description
        result.seconds[attack.key] = math.fsum(outcome["seconds"] for outcome in ordered)
        result.findings += list(dict.fromkeys(line for outcome in ordered for line in outcome["findings"]))[:3]
        result.examples = [Example(**example) for example in ordered[0]["examples"]] or result.examples

    def look_for_masking(self) -> None:
        result, subject = self.result, self.subject
        result.findings += filter(None, [masking.transfer_wins(result)])
        rows = torch.from_numpy(result.survivors).nonzero()[:_SURVIVORS_EXAMINED, 0]
        white_box = [name for name in result.attacks if not name.startswith("transfer-")]
        if not len(rows) or not white_box or any(name.startswith("autoattack") for name in white_box):
            return  # AutoAttack has a black-box stage, and checks of its own
        x, y = self.take(rows)
        loss = cross_entropy if all(name.startswith("pgd") for name in white_box) else margin
        few = slice(2 * masking.PROBED_IMAGES)
        sign = masking.dead_gradients(subject, x[few], y[few], loss)
        sign = sign or masking.black_box_wins(subject, self.threat, x, y, searched="fast" in white_box)
        if sign and "fast" in white_box:
            logger.warning('%s "fast" falls back to the full suite.', sign)
            full = build_attack("autoattack", subject, None, self.threat)
            self.run(full)
            result.correct["fast"] &= result.correct[full.key]
            result.attacks["fast"] += "; gradients looked masked, so it includes the full suite"
        result.findings += filter(None, [sign])

    def _report_progress(self, attack: str, chunks_done: int, chunks: int, share_of_this_one: float) -> None:
        self.on_progress(attack, chunks_done + share_of_this_one, chunks)

    def _attack_chunk(self, attack: Attack, number: int, tick: Callable[[float], None]) -> dict[str, Any]:
        tick(0)
        started, correct = time.perf_counter(), self.clean[self.chunks[number]].clone()
        x, y = self.take(self.chunks[number][correct])
        examples: list[dict[str, Any]] = []
        with forked_randomness(self.result.seed, number), autoattack.collected_warnings() as findings:
            if len(x) and self.threat.eps:
                x_adv = attack.run(x, y, self.result.seed + number, tick).nan_to_num(0.0)
                # A stray point is pulled back in and judged there: dropping it would flatter the model.
                stray = ~self.threat.contains(x_adv, x)
                x_adv[stray] = self.threat.projection(x)(x_adv)[stray]
                predicted = self.subject.logits(x_adv).argmax(1)
                broken = (predicted != y) & self.threat.contains(x_adv, x)
                correct[correct.clone()] = ~broken.cpu()
                shown = broken.nonzero()[:_EXAMPLES, 0].tolist() if number == 0 and x.ndim == 4 else []
                examples = [asdict(Example.of(x[i], x_adv[i], int(y[i]), int(predicted[i]))) for i in shown]
        return {
            "correct": correct,
            "examples": examples,
            "findings": findings,
            "seconds": time.perf_counter() - started,
        }

    def _folder_of(self, attack: Attack) -> Path | None:
        """Named after everything that a chunk depends on, so that a stale one is never read."""
        if self.folder is None:
            return None
        models = [weights_digest(each.model) for each in (self.subject, self.surrogate) if each is not None]
        identity = (__version__, models, self.result.sequence, self.threat, self.result.seed, self.subject.batch_size)
        return self.folder / f"{attack.key}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"
