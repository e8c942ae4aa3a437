"""Runs attacks over a test set in resumable chunks, and counts only what it can verify."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from ams_addon.attacks import ThreatModel
from ams_addon.attacks.fast import Audit
from ams_addon.attacks.losses import margin
from ams_addon.attacks.pgd import input_gradient
from ams_addon.attacks.threat import UNIT_BOUNDS
from ams_addon.contract.inputs import as_floats
from ams_addon.contract.labels import class_indices
from ams_addon.contract.logits import Classifier, predict_in_chunks
from ams_addon.evaluation.chunks import ChunkOutcome, StoredChunk
from ams_addon.evaluation.model import PreparedModel
from ams_addon.evaluation.result import Evaluation, Example, fingerprints
from ams_addon.isolation import autograd_enabled, forked_randomness
from ams_addon.runtime import ranks
from ams_addon.runtime.hardware import may_use_tf32

OnProgress = Callable[[str, float, int], None]

_IMAGES_CHECKED_AT_ONCE = 1024
_EXAMPLES_KEPT = 8
_FINDINGS_KEPT = 3


@dataclass
class Chunk:
    """What a search is given: correctly classified images `x`, their labels `y`, and a `seed`.

    It may call `report_progress` with the share that it has done, add to `findings`, and leave an `audit`.
    """

    x: Tensor
    y: Tensor
    seed: int
    report_progress: Callable[[float], None]
    findings: list[str] = field(default_factory=list)
    audit: Audit | None = None

    def reporting(self, model: Classifier, passes_per_image: float) -> Classifier:
        """`model`, reporting each call as a share of the passes expected. One chunk can take an hour on a CPU."""
        passes = 0

        def call(points: Tensor) -> Tensor:
            nonlocal passes
            passes += len(points)
            self.report_progress(min(passes / (passes_per_image * len(self.x)), 0.99))
            return model(points)

        return call


Search = Callable[[Chunk], Tensor]  # returns a candidate for each image, which the evaluator verifies


@dataclass(frozen=True)
class Attack:
    """An attack as results name it.

    `run(evaluator, rows)` returns those of the test set's `rows` that withstand it. It works through
    `evaluator.survivors`, once or in several stages.
    """

    name: str
    description: str
    run: Callable[["Evaluator", Tensor], Tensor]


class Evaluator:
    """One model, one test set and one threat model. Each `run(attack)` adds to `result`.

    Under `torch.distributed` every rank makes the same calls, and they share the chunks.

    Args:
        model: the model to evaluate.
        x: the test inputs, as bytes or as floats within the bounds.
        y: their labels.
        threat: what the attacks may do.
        seed: of the attacks' random choices.
        folder: where finished chunks are kept, and found again.
        on_progress: hears a stage's name, the chunks done and their number.
    """

    def __init__(
        self,
        model: PreparedModel,
        x: Tensor,
        y: Tensor,
        threat: ThreatModel,
        *,
        seed: int = 0,
        folder: Path | None = None,
        on_progress: OnProgress = lambda stage, done, total: None,
    ) -> None:
        for chunk in x.split(_IMAGES_CHECKED_AT_ONCE):
            threat.check_inputs(as_floats(chunk))
        self.model = model
        self.threat = threat
        self._x = x
        self._y = class_indices(y, model.classes).cpu()
        self._folder = folder
        self._on_progress = on_progress
        self._outcomes: list[ChunkOutcome] = []  # of the attack that is running

        self._clean = model.logits(x).argmax(1).cpu() == self._y
        fingerprint, sequence = fingerprints(x, self._y)
        self.result = Evaluation(
            norm=threat.norm,
            eps=threat.eps,
            seed=seed,
            classes=model.classes,
            fingerprint=fingerprint,
            sequence=sequence,
            labels=self._y.tolist(),
            correct={"clean": self._clean.numpy()},
            bounds=threat.bounds if threat.is_bounded else None,
            radii=threat.radii,
        )

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """These rows' inputs, as floats, and their labels, on the model's device."""
        device = self.model.device
        return as_floats(self._x[rows].to(device)).clamp(*self.threat.bounds), self._y[rows].to(device)

    def run(self, attack: Attack) -> None:
        """Attack every image that is classified correctly, and record the verdicts under the attack's name."""
        self._check_differentiable()
        self._outcomes = []
        rows = self._clean.nonzero()[:, 0]
        correct = torch.zeros_like(self._clean)
        correct[attack.run(self, rows) if self.threat.eps else rows] = True

        result = self.result
        result.correct[attack.name] = correct.numpy()
        result.attacks[attack.name] = attack.description
        result.seconds[attack.name] = sum(outcome.seconds for outcome in self._outcomes)
        findings = dict.fromkeys(finding for outcome in self._outcomes for finding in outcome.findings)
        result.findings += list(findings)[:_FINDINGS_KEPT]
        examples = next((outcome.examples for outcome in self._outcomes if outcome.examples), [])
        result.examples = [Example(**example) for example in examples] or result.examples
        audits = [Audit(**outcome.audit) for outcome in self._outcomes if outcome.audit]
        if audits:
            result.audit = sum(audits, Audit())

    def survivors(
        self,
        stage: str,
        search: Search,
        rows: Tensor,
        surrogate: PreparedModel | None = None,
        *,
        batches_per_chunk: int = 2,
    ) -> Tensor:
        """Those of `rows` that `search` does not break. `stage` names the search, which uses no model but these two."""
        if not len(rows):
            return rows
        # Of equal size, so that the last is not left with a few images, whose passes cost as much as a batch's.
        chunks = rows.tensor_split(math.ceil(len(rows) / (batches_per_chunk * self.model.batch_size)))
        own_numbers = range(ranks.rank(), len(chunks), ranks.world_size())
        outcomes = {}
        for done, number in enumerate(own_numbers):

            def report_progress(share: float, done: int = done) -> None:
                self._on_progress(stage, done + share, len(own_numbers))

            chunk = Chunk(*self.take(chunks[number]), self.result.seed + number, report_progress)
            outcomes[number] = self._stored_or_searched(stage, search, chunk, surrogate)
        for share in ranks.gather_objects(outcomes):
            outcomes |= share
        ordered = [outcomes[number] for number in range(len(chunks))]
        self._outcomes += ordered
        return rows[torch.cat([outcome.survived for outcome in ordered])]

    def _check_differentiable(self) -> None:
        x, y = self.take(torch.arange(min(2, len(self._y))))
        with autograd_enabled():
            input_gradient(lambda point: margin(self.model.exact(point), y), x)

    def _stored_or_searched(
        self, stage: str, search: Search, chunk: Chunk, surrogate: PreparedModel | None
    ) -> ChunkOutcome:
        if self._folder is None:
            return self._search(search, chunk)
        models = [self.model] if surrogate is None else [self.model, surrogate]
        settings = [stage, chunk.seed, [model.batch_size for model in models]]
        stored = StoredChunk(self._folder, models, chunk.x, chunk.y, self.threat, settings)
        outcome = stored.load()
        if outcome is None:
            outcome = self._search(search, chunk)
            stored.save(outcome)
        return outcome

    def _search(self, search: Search, chunk: Chunk) -> ChunkOutcome:
        chunk.report_progress(0)
        started = time.perf_counter()
        x = chunk.x
        x_adv = self._candidates(search, chunk)
        predicted = self.model.logits(x_adv).argmax(1)
        if may_use_tf32(self.model.device):
            # A search stops at a point that only its rounding misclassifies. Those images are searched again without.
            as_searched = predict_in_chunks(self.model.exact, x_adv, self.model.batch_size).argmax(1)
            misled = (predicted == chunk.y) & (as_searched != chunk.y)
            if misled.any():
                with self.model.as_in_verdicts():
                    again = Chunk(x[misled], chunk.y[misled], chunk.seed, lambda share: None, chunk.findings)
                    x_adv[misled] = self._candidates(search, again)
                predicted = self.model.logits(x_adv).argmax(1)
        broken = (predicted != chunk.y) & self.threat.contains(x_adv, x)

        are_pictures = x.ndim == 4 and self.threat.bounds == UNIT_BOUNDS
        shown = broken.nonzero()[:_EXAMPLES_KEPT, 0].tolist() if are_pictures else []
        examples = [asdict(Example.of(x[i], x_adv[i], int(chunk.y[i]), int(predicted[i]))) for i in shown]
        audit = None if chunk.audit is None else asdict(chunk.audit)
        return ChunkOutcome(~broken.cpu(), time.perf_counter() - started, chunk.findings, examples, audit)

    def _candidates(self, search: Search, chunk: Chunk) -> Tensor:
        with forked_randomness(chunk.seed):
            x_adv = search(chunk).nan_to_num(0.0)
        # A stray point is pulled back in and judged there: dropping it would flatter the model.
        stray = ~self.threat.contains(x_adv, chunk.x)
        x_adv[stray] = self.threat.projection(chunk.x)(x_adv)[stray]
        return x_adv
