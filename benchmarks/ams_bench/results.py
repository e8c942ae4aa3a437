"""Evaluations as they are stored in a run's `evaluations/` folder."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from ams_adapters.robustbench import Evaluation
from ams_bench.data.cache import digest
from ams_bench.runs import Run, read_json, write_json


def file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


@dataclass
class StoredResult:
    checkpoint: str
    weights: str  # the digest of the evaluated file
    dataset: str | None  # the published set, if its whole test split was used
    evaluation: Evaluation
    curves: dict[str, list[list[float]]] = field(default_factory=dict)

    @property
    def setting(self) -> tuple[str, str, float]:
        """Results with the same setting can be compared image by image."""
        return self.evaluation.sequence, self.evaluation.norm, self.evaluation.eps

    @classmethod
    def read(cls, path: Path) -> "StoredResult":
        content = read_json(path)
        evaluation = Evaluation.from_json(content["evaluation"])
        return cls(content["checkpoint"], content["weights"], content["dataset"], evaluation, content["curves"])

    def write(self, path: Path) -> None:
        write_json(path, vars(self) | {"evaluation": self.evaluation.to_json()})

    def add_to(self, run: Run) -> None:
        """Store this result, keeping the attacks and curves of an earlier one in the same setting."""
        path = run.folder / "evaluations" / f"{self.checkpoint}-{digest(self.setting, self.evaluation.seed)}.json"
        merged = StoredResult(**vars(self))
        if path.exists() and (earlier := StoredResult.read(path)).weights == self.weights:
            merged.evaluation, merged.curves = (
                self.evaluation.added_to(earlier.evaluation),
                earlier.curves | self.curves,
            )
        merged.write(path)


def stored_results(run: Run) -> list[StoredResult]:
    """Those of the run's present weights, the most telling first: its own radius, most images, most attacks."""
    current = {path.stem: file_digest(path) for path in run.folder.glob("*.safetensors")}
    found = [StoredResult.read(path) for path in sorted(run.folder.glob("evaluations/[!.]*.json"))]

    def merit(result: StoredResult) -> tuple[bool, int, int]:
        evaluation = result.evaluation
        own_threat = (evaluation.norm, evaluation.eps) == (run.config.norm, run.config.eps)
        return own_threat, evaluation.images, len(evaluation.attacks)

    return sorted((each for each in found if current.get(each.checkpoint) == each.weights), key=merit, reverse=True)
