"""The outcome of an evaluation: a verdict per image and attack, and all that is needed to compare it."""

import base64
import hashlib
import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ams_addon.training.batches import as_floats
from ams_addon.training.checkpoint import check_version

RESULT_VERSION = 1
Z_95 = 1.959964


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """A 95% interval for a proportion, sound near 0 and 1 too."""
    spread = Z_95**2 / count
    half_width = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
    return max(0, (share + spread / 2 - half_width) / (1 + spread)), min(
        1, (share + spread / 2 + half_width) / (1 + spread)
    )


def fingerprints(x: Tensor, y: Tensor) -> tuple[str, str]:
    """Of the labelled images as a set, and as a sequence."""
    digests = []
    for images, labels in zip(x.split(256), y.split(256), strict=True):
        levels = (as_floats(images.cpu()) * 65535).round().to(torch.int32).contiguous().numpy()
        digests += [
            hashlib.sha256(image.data).digest() + b"%d" % label
            for image, label in zip(levels, labels.tolist(), strict=True)
        ]
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16], hashlib.sha256(b"".join(digests)).hexdigest()[
        :16
    ]


@dataclass
class Example:
    """An image that an attack broke, for reports. Pixels are uint8, C×H×W, in base64."""

    label: int
    predicted: int
    shape: list[int]
    clean: str
    adversarial: str

    @classmethod
    def of(cls, clean: Tensor, adversarial: Tensor, label: int, predicted: int) -> "Example":
        encoded = [
            base64.b64encode((x * 255).round().byte().cpu().numpy().tobytes()).decode() for x in (clean, adversarial)
        ]
        return cls(label, predicted, list(clean.shape), *encoded)

    def images(self) -> list[np.ndarray]:
        return [
            np.frombuffer(base64.b64decode(x), np.uint8).reshape(self.shape) for x in (self.clean, self.adversarial)
        ]


@dataclass
class Evaluation:
    """`correct[name][i]` says whether image i is classified correctly both as it is and under attack `name`."""

    norm: str
    eps: float
    seed: int
    classes: int
    fingerprint: str
    sequence: str
    labels: list[int] = field(repr=False)
    correct: dict[str, np.ndarray] = field(repr=False)
    attacks: dict[str, str] = field(default_factory=dict)  # each one's settings, in words
    seconds: dict[str, float] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)  # reasons to distrust the figures
    examples: list[Example] = field(default_factory=list, repr=False)

    @property
    def images(self) -> int:
        return len(self.labels)

    @property
    def accuracy(self) -> dict[str, float]:
        return {name: float(verdicts.mean()) for name, verdicts in self.correct.items()}

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """95% intervals, for the sampling of test images only."""
        return {name: wilson_interval(share, self.images) for name, share in self.accuracy.items()}

    @property
    def survivors(self) -> np.ndarray:
        """The images that withstand every attack."""
        return np.logical_and.reduce(list(self.correct.values()))

    @property
    def worst_case(self) -> float:
        return float(self.survivors.mean())

    def per_class(self, verdicts: np.ndarray) -> np.ndarray:
        counts = np.bincount(self.labels, minlength=self.classes)
        return np.bincount(self.labels, verdicts, self.classes) / np.where(counts, counts, np.nan)

    def added_to(self, earlier: "Evaluation") -> "Evaluation":
        """This evaluation, with the attacks that only an earlier one of the same model and images ran."""
        # Doubts about a weaker attack's figure are settled by the full suite.
        judges = [each for each in (self, earlier) if "autoattack" in each.correct][:1] or [earlier, self]
        return replace(
            self,
            correct=earlier.correct | self.correct,
            attacks=earlier.attacks | self.attacks,
            seconds=earlier.seconds | self.seconds,
            findings=list(dict.fromkeys(finding for each in judges for finding in each.findings)),
            examples=self.examples or earlier.examples,
        )

    def to_json(self) -> dict[str, Any]:
        verdicts = {name: "".join("01"[int(flag)] for flag in flags) for name, flags in self.correct.items()}
        summary = {"images": self.images, "accuracy": self.accuracy, "intervals": self.intervals}
        return {"version": RESULT_VERSION, "summary": summary, **asdict(self), "correct": verdicts}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Evaluation":
        check_version(content.get("version"), RESULT_VERSION, "The evaluation")
        stored = {name: value for name, value in content.items() if name not in ("version", "summary")}
        stored["correct"] = {
            name: np.array([flag == "1" for flag in flags]) for name, flags in stored["correct"].items()
        }
        stored["examples"] = [Example(**example) for example in stored["examples"]]
        return cls(**stored)
