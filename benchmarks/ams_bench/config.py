"""Every setting of a run, validated. The defaults are the AMS paper's."""

import importlib
import inspect
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model

import ams_addon.methods
import ams_bench.rivals
from ams_adapters.networks import ModelSpec
from ams_adapters.suggest import unknown
from ams_addon import forgetting  # noqa: F401  (registers its part)
from ams_addon.attacks import PGD, ThreatModel
from ams_addon.attacks.pgd import Start
from ams_addon.attacks.threat import parse_norm, parse_number
from ams_addon.training import Objective, Part, Schedule
from ams_addon.training.augment import AUGMENTATIONS
from ams_addon.training.checkpoint import check_version
from ams_addon.training.engine import AttackMode
from ams_bench.recipes.parsing import Settings

for _package in (ams_addon.methods, ams_bench.rivals):  # a new file in either is a new method
    for _module in pkgutil.iter_modules(_package.__path__):
        importlib.import_module(f"{_package.__name__}.{_module.name}")

CONFIG_VERSION = 1
OBJECTIVES = {key: kind for key, kind in Part.registry.items() if issubclass(kind, Objective)}
PARTS = {key: kind for key, kind in Part.registry.items() if key not in OBJECTIVES}
_SHARES = ("start", "full", "warmup", "momentum", "decay")
_SUPPLIED_BY_THE_RUN = ("attack", "attack_mode", "threat", "pseudo_labels")


def _at_most_one(value: float) -> float:
    if value > 1:
        raise ValueError("Expected a fraction between 0 and 1; times are fractions of the run, so 0.5 is halfway")
    return value


def _not_a_truth_value(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Expected a number")
    return value


Whole = Annotated[int, BeforeValidator(_not_a_truth_value)]
Number = Annotated[float, BeforeValidator(parse_number), Field(ge=0)]
Share = Annotated[Number, AfterValidator(_at_most_one)]
Count = Annotated[Whole, Field(ge=1, le=10**9)]
Location = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


def _section_for(kind: type) -> Any:
    """A section with the options of a class's constructor, so that they are stated once."""
    options: dict[str, Any] = {
        name: (
            Share if name in _SHARES else Number if option.annotation is float else option.annotation,
            option.default,
        )
        for name, option in inspect.signature(kind).parameters.items()
        if name not in _SUPPLIED_BY_THE_RUN
    }
    return create_model(kind.__name__, __base__=Section, **options)


class AttackSection(Section):
    steps: Annotated[Whole, Field(ge=0, le=10_000)] = 10
    step_size: Number | None = None
    start: Start = "uniform"
    mode: AttackMode = "eval"


class OptimizerSection(Section):
    name: Literal["sgd", "adamw"] = "sgd"
    lr: Number = 0.1
    momentum: Share = 0.9
    nesterov: bool = True
    weight_decay: Number = 5e-4
    decay_norms: bool = True


class GeneratedSection(Section):
    path: Location | None = None
    labels: Location | None = None
    fraction: Number = 0.7
    full_pass: bool = False
    augment: bool = True


class PseudoLabelSection(Section):
    source: str = "simclr"
    counts: tuple[Count, ...] = (2, 10, 50, 100, 500)


_ScheduleSection = _section_for(Schedule)


class Config(Section):
    """The settings that all methods share. `make_config` adds a section for each objective and part."""

    version: int = CONFIG_VERSION
    dataset: str | None = "cifar10"
    data: Location | None = None
    image_size: Annotated[Whole, Field(ge=4, le=1024)] | None = None
    train_images: Count | None = None
    label_fraction: Annotated[Number, Field(gt=0, le=1)] = 1.0
    augment: str = "crop-flip"
    generated: GeneratedSection | None = None
    pseudo_labels: PseudoLabelSection = PseudoLabelSection()
    model: str | None = "preactresnet18"
    pretrained: bool = False
    normalise: bool = True
    init: Location | None = None
    method: str = "pgd"
    norm: Annotated[str, BeforeValidator(parse_norm)] = "Linf"
    eps: Number = 8 / 255
    attack: AttackSection = AttackSection()
    epochs: Annotated[Whole, Field(ge=1, le=100_000)] = 200
    batch_size: Annotated[Whole, Field(ge=2, le=2**20)] = 128
    seed: Annotated[Whole, Field(ge=0, lt=2**32)] = 0
    optimizer: OptimizerSection = OptimizerSection()
    schedule: _ScheduleSection = _ScheduleSection()  # type: ignore[valid-type]
    select: Literal["held-out", "test"] = "held-out"
    validate_every: Count = 1
    accelerate: bool = True
    compile: bool | None = None

    @property
    def threat(self) -> ThreatModel:
        return ThreatModel(self.norm, self.eps)

    def build_attack(self) -> PGD:
        return PGD(self.threat, self.attack.steps, self.attack.step_size, self.attack.start)

    @property
    def pretrains(self) -> bool:
        return self.method in ("simclr", "advcl")

    def options(self, key: str) -> Settings | None:
        """A section as keywords, or None where it is switched off."""
        section = getattr(self, key)
        return None if section is None else dict(section)

    def parts(self) -> list[Part]:
        return [kind(**options) for key, kind in PARTS.items() if (options := self.options(key)) is not None]

    def settings(self) -> Settings:
        """Plain values that `make_config` turns back into this configuration."""
        dumped = self.model_dump(mode="json")
        return {key: value for key, value in dumped.items() if value is not None or key not in Part.registry}


_sections: dict[str, Any] = {key: (_section_for(kind) | None, None) for key, kind in Part.registry.items()}
_FullConfig = create_model("FullConfig", __base__=Config, **_sections)


def make_config(settings: Settings) -> Config:
    """Validate settings, naming the first fault. What can be known without the data is checked here."""
    check_version(settings.get("version", CONFIG_VERSION), CONFIG_VERSION, "The configuration")
    method = settings.get("method", "pgd")
    if not isinstance(method, str) or method not in OBJECTIVES:
        raise unknown("method", method, OBJECTIVES)
    unused = dict.fromkeys(OBJECTIVES.keys() - {method})
    if stray := [key for key in unused if settings.get(key)]:
        raise ValueError(f"The method is {method}, so the settings under {stray[0]} would do nothing.")
    try:
        config = _FullConfig.model_validate(settings | unused | {method: settings.get(method) or {}})
    except ValidationError as errors:
        error = errors.errors()[0]
        key = ".".join(map(str, error["loc"]))
        if error["type"] == "extra_forbidden":
            raise unknown("key", key, _keys(_FullConfig)) from None
        raise ValueError(f"{key}: {error['msg'].removeprefix('Value error, ')} (got {error['input']!r:.80})") from None
    if config.augment not in AUGMENTATIONS:
        raise unknown("augmentation", config.augment, AUGMENTATIONS)
    if config.model is not None:
        ModelSpec(config.model)
    config.build_attack()
    Schedule(**dict(config.schedule))
    parts = {part.key for part in config.parts()}
    if "ams" in parts and (method == "simclr" or config.attack.steps == 0):
        raise ValueError("AMS distils on adversarial examples, and this recipe makes none.")
    if config.pretrains and (labelled := parts - {"ams", "lwf", "clipping", "averaging", "awp", "priming"}):
        raise ValueError(f"Pre-training has no labels, which {', '.join(sorted(labelled))} would need.")
    return config


def _keys(section: Any, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        for kind in (field.annotation, *get_args(field.annotation)):
            if inspect.isclass(kind) and Section in kind.__mro__:
                yield from _keys(kind, f"{prefix}{name}.")


def flatten(settings: Settings, prefix: str = "") -> Settings:
    flat: Settings = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {prefix + key: value}
    return flat


def differences(first: Settings, second: Settings) -> dict[str, tuple[Any, Any]]:
    """Dotted keys whose values differ. Where the data lie is no difference: their fingerprint is compared instead."""
    a, b = flatten(first), flatten(second)
    return {key: (a.get(key), b.get(key)) for key in a | b if a.get(key) != b.get(key) and key != "data"}
