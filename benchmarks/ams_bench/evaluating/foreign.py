"""Someone else's checkpoint, and what the user says of it: its network, normalisation and classes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from ams_adapters.datasets import Dataset
from ams_adapters.datasets.classes import canonical, numbered
from ams_adapters.networks import ModelSpec, Stem
from ams_adapters.weights.foreign import import_weights
from ams_adapters.weights.ours import Weights
from ams_addon.contract.errors import UserError, listed, unknown
from ams_addon.contract.options import check_fields
from ams_addon.evaluation.statistics import paired_difference
from ams_bench.evaluating.request import parse_numbers

logger = logging.getLogger("ams")

Normalisation = tuple[tuple[float, ...], tuple[float, ...]]

NORMALISATIONS: dict[str, Normalisation] = {
    "none": ((0.0,), (1.0,)),
    "half": ((0.5,), (0.5,)),
    "mnist": ((0.1307,), (0.3081,)),
    "cifar10": ((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    "cifar100": ((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    "tinyimagenet": ((0.4802, 0.4481, 0.3975), (0.2302, 0.2265, 0.2262)),
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}
_GAIN_THAT_BETRAYS_AN_ORDER = 0.25


@dataclass(frozen=True)
class ForeignOptions:
    """What a run knows about itself, and other people's files must be told. See `ams import --help`."""

    model: str | None = None
    normalise: str | None = None
    mean: str | None = None
    std: str | None = None
    key: str | None = None
    stem: Stem | None = None
    classes: str | None = None

    def __post_init__(self) -> None:
        check_fields(self)

    def check_describes(self, path: Path) -> None:
        """Refuse, before any data load, options that leave open what the network is."""
        if self.model is None or self.normalise is self.mean is self.std is None:
            raise UserError(
                f"{path} does not say which network it is for, or what input that expects. Give --model, and "
                f"--normalise ({', '.join(NORMALISATIONS)}) or --mean and --std."
            )
        ModelSpec(self.model)
        self._normalisation()

    def open(self, path: Path, classes: Sequence[str], input_shape: tuple[int, ...], key: str | None = None) -> Weights:
        """The file's weights, for a network of these classes and inputs. `key` picks a set if the options do not."""
        self.check_describes(path)
        spec = ModelSpec.for_inputs(str(self.model), len(classes), input_shape, *self._normalisation())
        weights = import_weights(path, replace(spec, stem=self.stem), self.key or key)
        return replace(weights, classes=list(classes), input_shape=input_shape)

    def class_names(self, dataset: Dataset) -> list[str]:
        """The class of each of the model's logits: the data's own, unless `classes` says otherwise."""
        text = self.classes
        if text is None:
            return dataset.classes
        if text == "alphabetical":
            return sorted(dataset.classes)
        if text.isdecimal():
            return numbered(int(text))
        is_file = "," not in text and Path(text).is_file()
        names = Path(text).read_text("utf-8-sig", errors="replace").splitlines() if is_file else text.split(",")
        classes = [canonical(name.strip()) for name in names if name.strip()]
        if len(classes) < 2 or len(set(classes)) < len(classes):
            raise UserError(f"--classes takes distinct names, a file of them, a count or 'alphabetical', not {text!r}.")
        return classes

    def check_class_order(self, classes: Sequence[str], labels: np.ndarray, predicted: np.ndarray) -> None:
        """Refuse an order of classes that the model's predictions belie. One that the user gave gets only a notice."""
        alphabetical = np.array([list(classes).index(name) for name in sorted(classes)])
        if _gain(alphabetical[predicted], predicted, labels) > 0:
            cure = "--classes alphabetical"
        elif _gain(_cross_validated(predicted, labels, len(classes)), predicted, labels) > _GAIN_THAT_BETRAYS_AN_ORDER:
            cure = "--classes " + ",".join(classes[each] for each in _best_order(predicted, labels, len(classes)))
        else:
            return
        fault = (
            f"The model gets {(predicted == labels).mean():.1%} right with its classes in the order "
            f"{listed(classes)}, and far more in another. Its order seems to be: {cure}"
        )
        if self.classes is None:
            raise UserError(fault)
        logger.warning(fault)

    def _normalisation(self) -> Normalisation:
        if self.normalise is None:
            if self.mean is None or self.std is None:
                raise UserError("Give both --mean and --std.")
            return parse_numbers(self.mean), parse_numbers(self.std)
        if self.mean is not None or self.std is not None:
            raise UserError("Give --normalise, or --mean and --std, but not both.")
        if self.normalise.lower() not in NORMALISATIONS:
            raise UserError(
                f"{unknown('normalisation', self.normalise, NORMALISATIONS)} Numbers go in --mean and --std."
            )
        return NORMALISATIONS[self.normalise.lower()]


def _gain(reordered: np.ndarray, predicted: np.ndarray, labels: np.ndarray) -> float:
    """The lower end of the interval for what reordering gains in accuracy."""
    return paired_difference((reordered == labels)[None].astype(float) - (predicted == labels)).low


def _best_order(predicted: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """The label that each logit stands for, if the model is as accurate as it can be."""
    confusion = np.eye(count) / 2  # ties keep the given order
    np.add.at(confusion, (predicted, labels), 1)
    return linear_sum_assignment(confusion, maximize=True)[1]


def _cross_validated(predicted: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """Each half of the predictions in the order that suits the other half. Fitting both would always gain."""
    reordered = predicted.copy()
    first_half = np.random.default_rng(0).random(len(labels)) < 0.5
    for half in (first_half, ~first_half):
        reordered[half] = _best_order(predicted[~half], labels[~half], count)[predicted[half]]
    return reordered
