"""What the user asks of an evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ams_adapters.datasets.dataset import Layout, PixelRange, Reading
from ams_adapters.robustbench.leaderboard import usual_radius
from ams_addon.attacks import ThreatModel
from ams_addon.attacks.threat import parse_norm
from ams_addon.contract.errors import UserError, unknown
from ams_addon.contract.options import Count, Natural, check_fields, parse_number
from ams_addon.evaluation.attacks import check_name, is_transfer
from ams_bench.runs.folder import CHECKPOINTS
from ams_bench.runs.sources import DataSource


@dataclass(frozen=True)
class DataOptions:
    """The options that name data on the command line. `pixel_range` is text such as "0,4095"."""

    path: Path | None = None
    dataset: str | None = None
    layout: Layout | None = None
    pixel_range: str | None = None
    image_size: Count | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        Reading(pixel_range=self._range())

    def applied_to(self, source: DataSource) -> DataSource:
        """`source`, with whatever these options say in its place."""
        if self.path is not None:
            source = replace(source, path=self.path.expanduser().absolute())
        elif self.dataset not in (None, source.name):
            source = DataSource(self.dataset)
        given = {
            "name": self.dataset,
            "layout": self.layout,
            "pixel_range": self._range(),
            "image_size": self.image_size,
        }
        return replace(source, **{name: value for name, value in given.items() if value is not None})  # type: ignore[arg-type]

    def _range(self) -> PixelRange | None:
        if self.pixel_range is None:
            return None
        values = parse_numbers(self.pixel_range)
        if len(values) != 2:
            raise UserError(f"--pixel-range takes two numbers, such as 0,4095, not {self.pixel_range!r}.")
        return values[0], values[1]


@dataclass(frozen=True)
class EvaluationRequest:
    """How to evaluate. What is left as None comes from the run; `checkpoints` are then all that it has."""

    attacks: Sequence[str] = ("pgd20", "cw20", "autoattack")
    checkpoints: Sequence[str] | None = None
    images: Count | None = None
    norm: str | None = None
    eps: float | str | None = None
    data: DataOptions = DataOptions()
    surrogate: Path | None = None
    curves: bool = False
    seed: Natural = 0
    batch_size: Count | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        for name in self.attacks:
            check_name(name)
            if is_transfer(name) and self.surrogate is None:
                raise UserError(f"{name} needs a model to craft its examples on: --surrogate RUN")
        if self.checkpoints is not None:
            for name in set(self.checkpoints or [""]) - set(CHECKPOINTS):
                raise unknown("checkpoint", name, (*CHECKPOINTS, "both"))

    @property
    def all_attacks(self) -> list[str]:
        """`attacks`, with the usual transfer attacks if there is a surrogate and none is named."""
        unused_surrogate = self.surrogate is not None and not any(map(is_transfer, self.attacks))
        return [*self.attacks, *(["transfer-pgd20", "transfer-cw20"] if unused_surrogate else [])]

    def threat(self, own: ThreatModel) -> ThreatModel:
        """The threat model asked for. `own` is the model's, which stands in for what is not said."""
        norm = parse_norm(self.norm or own.norm)
        default_radius = own.eps if norm == own.norm else usual_radius(norm)
        return ThreatModel(norm, default_radius if self.eps is None else self.eps, own.bounds)


def parse_numbers(text: str) -> tuple[float, ...]:
    """Numbers as people list them: "0.5,0.4,0.3", with or without brackets and spaces."""
    return tuple(map(parse_number, text.strip("[]() ").replace(",", " ").split()))
