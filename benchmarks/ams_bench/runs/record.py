"""`run.json`: what went into a run, and what it found and chose."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ams_adapters.networks import ModelSpec
from ams_addon.contract.errors import UserError
from ams_addon.storage.files import check_version, write_file
from ams_addon.storage.provenance import Provenance
from ams_addon.training import Acceleration
from ams_bench.recipes.parsing import Settings
from ams_bench.recipes.schema import Config

RUN_VERSION = 2
TRAINING_IMAGES = "images or labels"


_adapter: Any = cache(TypeAdapter)


@dataclass(frozen=True)
class RunRecord:
    """The fields with defaults came with version 2. For an older run they are unknown.

    Args:
        version: of this format.
        ams_addon: the release that began the run.
        torch: torch's version then.
        device: the card's model, or "cpu".
        processes: how many ranks it had.
        acceleration: the speed-ups in use.
        network: the model.
        classes: each logit's class.
        fingerprint: the digest of the training set.
        train_images: how many of those it trains on.
        deviations: where it departs from its paper.
        held_out: the rows of the training set that it never trains or clusters on.
        settings: its configuration. `config.yaml` is a copy for people.
        input_shape: of one input.
        contents: the digests of its other inputs, as in `Provenance.contents`.
        identity: the digest of its provenance, which its weights files repeat.
        files: once it is finished, the digest of each file that holds its outcome.
        imported: for a run made by `ams import`, the name of the original file.
    """

    version: int
    ams_addon: str
    torch: str
    device: str
    processes: int
    acceleration: Acceleration
    network: ModelSpec
    classes: list[str]
    fingerprint: str
    train_images: int
    deviations: list[str]
    held_out: list[int] = field(repr=False)
    settings: Settings | None = None
    input_shape: tuple[int, ...] | None = None
    contents: dict[str, str | None] = field(default_factory=dict)
    identity: str | None = None
    files: dict[str, str] = field(default_factory=dict)
    imported: str | None = None


def provenance_of(
    config: Config, fingerprint: str, contents: dict[str, str | None], without: Iterable[str] = ()
) -> Provenance:
    """The one record that resuming and pairing ask, less the parts or keys `without`."""
    return Provenance(config.deciding_settings(without), {TRAINING_IMAGES: fingerprint, **contents})


def read_json(path: Path) -> dict[str, Any]:
    """A JSON file of ours, of any version that this release can read."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged, or is another tool's: {error}") from None
    check_version(content.get("version") if isinstance(content, dict) else None, RUN_VERSION, path)
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write plain values, with the format's version, atomically."""
    write_file(path, json.dumps({"version": RUN_VERSION, **content}) + "\n")


def from_json[Record](kind: type[Record], content: Any, path: Path) -> Record:
    """A typed record from plain values that were read from `path`."""
    try:
        return _adapter(kind).validate_python(content)
    except ValidationError as errors:
        error = errors.errors()[0]
        fault = f"{'.'.join(map(str, error['loc']))}: {error['msg']}"
        raise UserError(f"{path} is damaged, or is another tool's ({fault}).") from None


def to_json(record: Any) -> dict[str, Any]:
    """A typed record as plain values."""
    return _adapter(type(record)).dump_python(record, mode="json")
