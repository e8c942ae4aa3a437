"""The outcome of an evaluation: a verdict per image and attack, and all that is needed to compare it."""

import base64
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ams_addon.attacks.fast import Audit
from ams_addon.attacks.threat import UNIT_BOUNDS, Bounds, ThreatModel
from ams_addon.contract.inputs import as_floats
from ams_addon.evaluation.statistics import wilson_interval
from ams_addon.storage.digest import digest_of_all, full_digest
from ams_addon.storage.files import check_version

RESULT_VERSION = 2
_IMAGES_AT_ONCE = 256
_LEVELS = 65535


def fingerprints(x: Tensor, y: Tensor) -> tuple[str, str]:
    """The digests of labelled images as a set and as a sequence. They are the same for bytes and for floats."""
    samples = []
    for images, labels in zip(x.split(_IMAGES_AT_ONCE), y.split(_IMAGES_AT_ONCE), strict=True):
        values = as_floats(images.cpu())
        in_unit_range = bool(x.dtype == torch.uint8 or values.abs().max() <= 1.001)
        canonical = (values * _LEVELS).round().int() if in_unit_range else values
        samples += [
            full_digest([image]) + b"%d" % label
            for image, label in zip(canonical.numpy(), labels.tolist(), strict=True)
        ]
    return digest_of_all(sorted(samples)), digest_of_all(samples)


def is_class_count_notice(message: str) -> bool:
    """AutoAttack remarks on few classes even when its suite has been adapted to them. That is no finding."""
    return "DLR loss" in message or "target classes" in message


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
        """From two images in [0, 1]."""

        def encoded(image: Tensor) -> str:
            return base64.b64encode((image * 255).round().byte().cpu().numpy().tobytes()).decode()

        return cls(label, predicted, list(clean.shape), encoded(clean), encoded(adversarial))

    def images(self) -> list[np.ndarray]:
        """The clean image and the adversarial one."""
        pixels = (np.frombuffer(base64.b64decode(text), np.uint8) for text in (self.clean, self.adversarial))
        return [each.reshape(self.shape) for each in pixels]


@dataclass
class Evaluation:
    """What `evaluate` found. Accuracies are fractions.

    Args:
        norm: "Linf" or "L2".
        eps: the radius.
        seed: of the attacks' random choices.
        classes: how many logits the model has.
        fingerprint: the digest of the labelled images as a set.
        sequence: their digest in their order.
        labels: each image's class.
        correct: `correct[name][i]` says whether image i is classified correctly both as it is and under attack `name`.
            The first name is "clean".
        attacks: each attack's settings, in words.
        seconds: the time that each attack took.
        findings: reasons to distrust the figures.
        examples: a few images that were broken.
        bounds: the range of valid inputs.
        radii: each feature's own radius, if they differ. `eps` is then the largest.
        audit: what the attack "fast" found when it checked its own survivors.
    """

    norm: str
    eps: float
    seed: int
    classes: int
    fingerprint: str
    sequence: str
    labels: list[int] = field(repr=False)
    correct: dict[str, np.ndarray] = field(repr=False)
    attacks: dict[str, str] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list, repr=False)
    bounds: Bounds | None = UNIT_BOUNDS
    radii: Any = field(default=None, repr=False)
    audit: Audit | None = None

    @property
    def threat(self) -> ThreatModel:
        """The norm, the radius and the bounds."""
        return ThreatModel(self.norm, self.radii or self.eps, self.bounds)

    @property
    def images(self) -> int:
        """How many there are."""
        return len(self.labels)

    @property
    def accuracy(self) -> dict[str, float]:
        """The clean accuracy, and that under each attack."""
        return {name: float(verdicts.mean()) for name, verdicts in self.correct.items()}

    @property
    def balanced_accuracy(self) -> dict[str, float]:
        """Like `accuracy`, but each class counts equally. The worst case is under "worst case"."""
        verdicts = self.correct | {"worst case": self.survivors}
        return {name: float(np.nanmean(self.per_class(flags))) for name, flags in verdicts.items()}

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """95% intervals, for the sampling of test images only."""
        return {name: wilson_interval(share, self.images) for name, share in self.accuracy.items()}

    @property
    def survivors(self) -> np.ndarray:
        """Which images withstand every attack, [images]."""
        return np.logical_and.reduce(list(self.correct.values()))

    @property
    def worst_case(self) -> float:
        """The share of the images that withstand every attack."""
        return float(self.survivors.mean())

    @property
    def may_be_left(self) -> float | None:
        """After "fast": a 95% bound on the share of the images that a further round of its audit would break."""
        if self.audit is None:
            return None
        return wilson_interval(min(self.audit.last_finds / self.images, 1), self.images)[1]

    def describe_audit(self) -> str | None:
        """What the audit of "fast" found, and what it may have left, in a sentence."""
        if self.audit is None or self.may_be_left is None:
            return None
        finds = " and ".join(f"{count:,} by {probe}" for probe, count in self.audit.broken.items())
        return (
            f"The audit of fast's {self.audit.examined:,} survivors broke {finds}. "
            f"A further round would take at most {100 * self.may_be_left:.2f} points (95%)."
        )

    def per_class(self, verdicts: np.ndarray) -> np.ndarray:
        """The mean of `verdicts` in each class, [classes]; NaN for a class without images."""
        counts = np.bincount(self.labels, minlength=self.classes)
        return np.bincount(self.labels, verdicts, self.classes) / np.where(counts, counts, np.nan)

    def under(self, attack: str) -> "Evaluation":
        """This evaluation as if only `attack` had run."""
        correct = {name: self.correct[name] for name in ("clean", attack)}
        return replace(self, correct=correct, attacks={attack: self.attacks[attack]})

    def added_to(self, earlier: "Evaluation") -> "Evaluation":
        """This evaluation joined to an earlier one of the same model and images. What either broke stays broken."""
        correct = earlier.correct | self.correct
        attacks = earlier.attacks | self.attacks
        for name in self.attacks.keys() & earlier.attacks.keys():
            correct[name] = self.correct[name] & earlier.correct[name]
            # A stored "fast" without an audit adds its verdicts, but does not make the audited one another attack.
            audited = [each for each in (earlier, self) if name == "fast" and each.audit]
            variants = {variant for each in audited or (earlier, self) for variant in each.attacks[name].split(" | ")}
            attacks[name] = " | ".join(sorted(variants))
        # Doubts about a weaker attack's figure are settled by the full suite.
        with_suite = [each for each in (earlier, self) if any(name.startswith("autoattack") for name in each.attacks)]
        findings = [finding for each in with_suite or (earlier, self) for finding in each.findings]
        return replace(
            self,
            correct=correct,
            attacks=attacks,
            seconds=earlier.seconds | self.seconds,
            findings=list(dict.fromkeys(findings)),
            examples=self.examples or earlier.examples,
            audit=self.audit or earlier.audit,
        )

    def to_json(self) -> dict[str, Any]:
        """Plain values for `json.dump`, which `from_json` reads back."""
        verdicts = {name: "".join("1" if flag else "0" for flag in flags) for name, flags in self.correct.items()}
        summary = {"images": self.images, "accuracy": self.accuracy, "intervals": self.intervals}
        return {"version": RESULT_VERSION, "summary": summary, **asdict(self), "correct": verdicts}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Evaluation":
        """From what `to_json` returned, in this release or an earlier one."""
        check_version(content.get("version"), RESULT_VERSION, "The evaluation")
        stored = {name: value for name, value in content.items() if name not in ("version", "summary")}
        stored["correct"] = {name: np.array(list(flags)) == "1" for name, flags in stored["correct"].items()}
        stored["examples"] = [Example(**example) for example in stored["examples"]]
        stored["findings"] = [finding for finding in stored["findings"] if not is_class_count_notice(finding)]
        if stored.get("bounds"):
            stored["bounds"] = tuple(stored["bounds"])
        if stored.get("audit"):
            stored["audit"] = Audit(**stored["audit"])
        return cls(**stored)
