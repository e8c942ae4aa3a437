"""Every setting of a run, validated. The defaults are the AMS paper's."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ValidationError, create_model

from ams_adapters.datasets.dataset import Layout, PixelRange, Reading
from ams_adapters.networks import ModelSpec
from ams_adapters.user_code import absolute_name, is_user_code
from ams_addon.attacks import PGD, ThreatModel
from ams_addon.attacks.pgd import Start
from ams_addon.attacks.threat import UNIT_BOUNDS, Bounds, parse_norm
from ams_addon.contract.errors import UserError, listed, unknown
from ams_addon.contract.options import BelowOne, Fraction, NonNegative, Positive, Range
from ams_addon.data.augment import AUGMENTATIONS
from ams_addon.runtime.engine import AttackMode
from ams_addon.storage.files import check_version
from ams_addon.storage.provenance import dotted
from ams_addon.training import Objective, Part, Schedule
from ams_bench.recipes import methods
from ams_bench.recipes.parsing import Settings
from ams_bench.recipes.sections import Location, Section, first_fault, section_for

CONFIG_VERSION = 1
# These say where data lie or how to read them. What results from them is known by its content instead.
_KNOWN_BY_CONTENT = (
    *("dataset", "data", "layout", "pixel_range", "test_fraction"),
    *("init", "generated.path", "generated.labels"),
)


def _between(low: int, high: int) -> Range:
    return Range(f"a whole number from {low} to {high:,}", lambda value: low <= value <= high)


Size = Annotated[int, _between(1, 10**9)]
_ScheduleSection = section_for(Schedule)


class AttackSection(Section):
    """The training attack. `step_fraction` gives the step in radii, and is lengthened if the steps are too few."""

    steps: Annotated[int, _between(0, 10_000)] = 10
    step_size: Positive | None = None
    step_fraction: Positive | None = None
    start: Start = "uniform"
    mode: AttackMode = "eval"
    allow_short: bool = False
    noise: NonNegative = 0.0


class OptimizerSection(Section):
    """`decay_norms` says whether weight decay applies to normalisation layers too. See `Muon` for `other_rate`."""

    name: Literal["sgd", "adamw", "muon"] = "sgd"
    lr: NonNegative = 0.1
    momentum: Fraction = 0.9
    nesterov: bool = True
    weight_decay: NonNegative = 5e-4
    decay_norms: bool = True
    other_rate: NonNegative = 0.1


class GeneratedSection(Section):
    """Generated images. See `load_generated` and `MixedBatches`."""

    path: Location | None = None
    labels: Location | None = None
    fraction: Fraction = 0.7
    full_pass: bool = False
    augment: bool = True


class PseudoLabelSection(Section):
    """`source` is "simclr", "timm/NAME" or a file."""

    source: str = "simclr"
    counts: tuple[Size, ...] = (2, 10, 50, 100, 500)

    @property
    def file(self) -> Path | None:
        """The source, if it is a file."""
        is_encoder = self.source == "simclr" or self.source.startswith("timm/")
        return None if is_encoder else Path(self.source).expanduser()


class Config(Section):
    """The settings that all methods share. `make_config` adds a section for each objective and part."""

    version: int = CONFIG_VERSION
    dataset: str | None = "cifar10"
    data: Location | None = None
    layout: Layout | None = None
    pixel_range: PixelRange | None = None
    image_size: Annotated[int, _between(4, 1024)] | None = None
    test_fraction: BelowOne = 0.2
    train_images: Size | None = None
    label_fraction: Annotated[float, Range("a fraction above 0, up to 1", lambda value: 0 < value <= 1)] = 1.0
    augment: str = "crop-flip"
    generated: GeneratedSection | None = None
    pseudo_labels: PseudoLabelSection = PseudoLabelSection()
    model: Annotated[str, AfterValidator(absolute_name)] | None = "preactresnet18"
    pretrained: bool = False
    normalise: bool = True
    init: Location | None = None
    method: str = "pgd"
    norm: Annotated[str, BeforeValidator(parse_norm)] = "Linf"
    eps: NonNegative = 8 / 255
    bounds: Bounds | None = None
    attack: AttackSection = AttackSection()
    epochs: Annotated[int, _between(1, 100_000)] = 200
    batch_size: Annotated[int, _between(2, 2**20)] = 128
    seed: Annotated[int, _between(0, 2**32 - 1)] = 0
    optimizer: OptimizerSection = OptimizerSection()
    schedule: _ScheduleSection = _ScheduleSection()  # type: ignore[valid-type]
    select: Literal["held-out", "test", "last"] = "held-out"
    validate_every: Size = 1
    recover: bool = True
    accelerate: bool = True
    compile: bool | None = None
    graph: bool | None = None

    @property
    def threat(self) -> ThreatModel:
        """The norm, the radius and the bounds: [0, 1] for images, and by default none for other inputs."""
        return ThreatModel(self.norm, self.eps, self.bounds if self.layout == "signals" else UNIT_BOUNDS)

    @property
    def objective(self) -> type[Objective]:
        """The base method's class."""
        return methods.objectives()[self.method]

    @property
    def parts(self) -> dict[str, type[Part]]:
        """The classes of the parts that are switched on, by key."""
        return {key: kind for key, kind in methods.parts().items() if self.options(key) is not None}

    @property
    def pretrains(self) -> bool:
        """Whether it learns without labels, and so yields an encoder and no classifier."""
        return not self.objective.traits.needs_labels

    def options(self, key: str) -> Settings | None:
        """A method's section as keywords, or None where it is switched off."""
        section = getattr(self, key, None)
        return None if section is None else dict(section)

    def build_attack(self) -> PGD:
        """The training attack."""
        attack = self.attack
        step_size = attack.step_size
        if step_size is None and attack.step_fraction and self.eps:
            relative = PGD(self.threat, attack.steps, attack.step_fraction * self.eps, attack.start, allow_short=True)
            step_size = relative.step_size if attack.allow_short or not relative.falls_short() else None
        return PGD(self.threat, attack.steps, step_size, attack.start, attack.allow_short, attack.noise)

    def settings(self) -> Settings:
        """Plain values that `make_config` turns back into this configuration."""
        dumped = self.model_dump(mode="json")
        return {key: value for key, value in dumped.items() if value is not None or key in Config.model_fields}

    def deciding_settings(self, without: Iterable[str] = ()) -> Settings:
        """For a `Provenance`: by dotted key, those that decide the outcome, less the parts or keys `without`."""
        left_out = {"version", "graph", *without}
        settings = dotted({key: value for key, value in self.settings().items() if key not in left_out})
        for key in (*_KNOWN_BY_CONTENT, "generated", "attack.step_fraction", "attack.allow_short"):
            settings.pop(key, None)
        if self.init is not None:
            settings.pop("model", None)
        elif self.model is not None and is_user_code(self.model):  # a file is known by its text
            settings["model"] = Path(self.model).name
        if self.pseudo_labels.file is not None:
            settings["pseudo_labels.source"] = "a file"
        switched_on = [key for key in self.parts if key not in left_out] + (["generated"] if self.generated else [])
        settings["parts"] = " + ".join(switched_on) or "none"
        settings["attack.step_size"] = float(f"{self.build_attack().step_length:.6g}")
        return settings


def make_config(settings: Settings) -> Config:
    """Validate settings, naming the first fault. What can be known without the data is checked here."""
    check_version(settings.get("version", CONFIG_VERSION), CONFIG_VERSION, "The configuration")
    method = settings.get("method", Config.model_fields["method"].default)
    objectives = methods.objectives()
    if not isinstance(method, str) or method not in objectives:
        raise unknown("method", method, objectives)
    unused = dict.fromkeys(objectives.keys() - {method})
    for key in unused:
        if settings.get(key):
            raise UserError(f"The method is {method}, so the settings under {key} would do nothing.")
    schema = full_schema()
    try:
        config = schema.model_validate(settings | unused | {method: settings.get(method) or {}})
    except ValidationError as errors:
        raise first_fault(errors, schema) from None
    _check_across_sections(config)
    return config


def full_schema() -> type[Config]:
    """`Config` with a section for each method in the table."""
    table: Any = tuple(methods.all_methods().items())
    return _schema_for(table)


@cache
def _schema_for(table: tuple[tuple[str, type[Part]], ...]) -> type[Config]:
    sections: dict[str, Any] = {}
    for key, kind in table:
        if key in Config.model_fields or hasattr(Config, key):
            raise UserError(f"{kind.__name__} cannot have the key {key!r}, which names another setting.")
        supplied = methods.SUPPLIED_BY_THE_RUN if issubclass(kind, Objective) else ()
        sections[key] = (section_for(kind, leave_out=supplied) | None, None)
    return create_model("FullConfig", __base__=Config, **sections)


def _check_across_sections(config: Config) -> None:
    if config.augment not in AUGMENTATIONS:
        raise unknown("augmentation", config.augment, AUGMENTATIONS)
    if config.model is not None:
        ModelSpec(config.model)
    Reading(pixel_range=config.pixel_range)
    if config.layout != "signals" and config.bounds is not None:
        raise UserError("bounds are for inputs that are not images. Those are always in [0, 1].")
    if config.layout == "signals" and (config.augment != "none" or config.pretrains or config.image_size):
        raise UserError("Augmentation, image_size and pre-training need images, and these inputs are not.")
    attack = config.build_attack()
    makes_examples = config.objective.traits.attacks and attack.steps
    for key, kind in config.parts.items():
        kind(**(config.options(key) or {}))
        if kind.traits.needs_attack and not makes_examples:
            raise UserError(f"{key} works on adversarial examples, and this recipe makes none.")
        if kind.traits.needs_indices and config.generated:
            raise UserError(f"{key} keeps a target per training image, which generated data rule out.")
    labelled = [key for key, kind in config.parts.items() if kind.traits.needs_labels]
    labelled += ["generated"] if config.generated else []
    if config.pretrains and labelled:
        raise UserError(f"Pre-training has no labels, which {listed(labelled)} would need.")
