"""Our weights files: safetensors whose header says what the network is, what it classifies and what it has seen."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from ams_adapters.extras import needs_extra
from ams_adapters.networks import ModelSpec
from ams_adapters.user_code import UserCode, is_user_code
from ams_addon.contract.errors import UserError
from ams_addon.isolation import forked_randomness
from ams_addon.storage.digest import state_digest
from ams_addon.storage.files import check_version, write_file
from ams_addon.storage.provenance import Lineage

with needs_extra("eval"):
    import safetensors
    import safetensors.torch

WEIGHTS_VERSION = 2
_METADATA_KEY = "ams-addon"
_ID_FIELDS = ("trained", "held_out")


@dataclass
class Weights:
    """A model as a file holds it. What the file does not say is None.

    Args:
        state: the state dict.
        spec: the network.
        trained_head: False for a pre-trained encoder, whose last layer is still random.
        classes: the name of each logit's class.
        input_shape: of one input, such as (channels, height, width).
        lineage: what the model has seen.
        run: the digest of the provenance of the run that wrote it.
        pixel_range: the values that stood for black and white in its images, if they had to be declared.
    """

    state: Mapping[str, Tensor]
    spec: ModelSpec
    trained_head: bool = True
    classes: Sequence[str] | None = None
    input_shape: tuple[int, ...] | None = None
    lineage: Lineage | None = None
    run: str | None = None
    pixel_range: tuple[float, float] | None = None

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """`input_shape`; or where that is not known, the square image of the spec."""
        return self.input_shape or (self.spec.channels, self.spec.image_size, self.spec.image_size)

    def check_classifies(self, name: object) -> None:
        """Refuse an encoder whose last layer is not trained. `name` says whose weights these are."""
        if not self.trained_head:
            raise UserError(f"{name} is a pre-trained encoder with no classifier. Fine-tune it first.")

    def build(self) -> nn.Module:
        """The network with these weights, in eval mode."""
        with forked_randomness():
            model = self.spec.build()
        self.load_into(model)
        return model.eval()

    def load_into(self, model: nn.Module) -> None:
        """Give `model` these weights, all of them and no others."""
        state = self.state
        if self.spec.origin == "huggingface" and state.keys() != model.state_dict().keys():
            bare = self.spec.in_current_names({name.removeprefix("net."): tensor for name, tensor in state.items()})
            state = {f"net.{name}": tensor for name, tensor in bare.items()}
        try:
            model.load_state_dict(state)
        except RuntimeError as error:
            raise UserError(f"The weights do not fit {self.spec.name}: {' '.join(str(error).split())[:300]}") from None

    def save(self, path: Path) -> None:
        """Write the file, atomically."""
        tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in self.state.items()}
        header = {
            "version": WEIGHTS_VERSION,
            "checksum": state_digest(tensors),
            "spec": asdict(self.spec.with_code()),
            "trained_head": self.trained_head,
            "classes": self.classes,
            "input_shape": self.input_shape,
            "lineage": self.lineage and _encoded(self.lineage),
            "run": self.run,
            "pixel_range": self.pixel_range,
        }
        write_file(path, safetensors.torch.save(tensors, {_METADATA_KEY: json.dumps(header)}))


def save_weights(
    path: str | Path,
    state: Mapping[str, Tensor],
    spec: ModelSpec,
    *,
    trained_head: bool = True,
    classes: Sequence[str] | None = None,
) -> None:
    """Write a `.safetensors` file that `load_model` opens without being told its network.

    `classes` names each logit's class, so that `ams eval` can check them against the data's.
    """
    if Path(path).suffix.lower() != ".safetensors":
        raise UserError(f"A weights file's name must end in .safetensors, and {path} does not.")
    if classes is not None and len(classes) != spec.classes:
        raise UserError(f"There are {len(classes)} class names for a network of {spec.classes} classes.")
    Weights(state, spec, trained_head, None if classes is None else list(classes)).save(Path(path))


def read_weights(path: Path) -> Weights | None:
    """The content of a file of ours, or None if someone else wrote it."""
    if path.suffix.lower() != ".safetensors":
        return None
    state, metadata = read_safetensors(path)
    if _METADATA_KEY not in metadata:
        return None
    header = json.loads(metadata[_METADATA_KEY])
    check_version(header.get("version"), WEIGHTS_VERSION, path)
    if header["version"] > 1 and header["checksum"] != state_digest(state):
        raise UserError(f"{path} is damaged: its checksum does not match.")
    return Weights(
        state=state,
        spec=spec_from_json(header["spec"]),
        trained_head=header["trained_head"],
        classes=header.get("classes"),
        input_shape=tuple(header["input_shape"]) if header.get("input_shape") else None,
        lineage=_decoded(header["lineage"]) if header.get("lineage") else None,
        run=header.get("run"),
        pixel_range=header.get("pixel_range") and tuple(header["pixel_range"]),
    )


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata of anyone's safetensors file."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is cut off, or is not a safetensors file (a saved web page?): {error}") from error


def spec_from_json(fields: Mapping[str, Any]) -> ModelSpec:
    """A `ModelSpec` from its fields as JSON holds them. Code that it names is not trusted for that."""
    restored: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()
    }
    if is_user_code(restored["name"]):
        restored["code"] = UserCode(**restored.get("code") or {"name": restored["name"]})
    return ModelSpec(**restored)


def _encoded(lineage: Lineage) -> dict[str, Any]:
    ids = {name: base64.b64encode(getattr(lineage, name).astype("<i8").tobytes()).decode() for name in _ID_FIELDS}
    return vars(lineage) | ids


def _decoded(fields: dict[str, Any]) -> Lineage:
    ids = {name: np.frombuffer(base64.b64decode(fields[name]), "<i8") for name in _ID_FIELDS}
    restored: dict[str, Any] = {**fields, **ids, "datasets": tuple(fields["datasets"])}
    return Lineage(**restored)
