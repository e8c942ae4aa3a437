"""A model as one file that needs none of our code: ONNX, or the `.pt2` of `torch.export`."""

import io
import json
import logging
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ams_adapters.datasets.classes import numbered
from ams_adapters.extras import needs_extra
from ams_adapters.weights.ours import Weights
from ams_addon.contract.errors import UserError, first_line
from ams_addon.contract.logits import Classifier
from ams_addon.isolation import forked_randomness
from ams_addon.networks.wrapped import Wrapped
from ams_addon.storage.files import write_file
from ams_bench.output.files import check_replaceable

_PRODUCER = "ams-addon"
_DESCRIPTION_FILE = "ams-addon.json"
_BATCHES_CHECKED = (1, 5)
_TOLERANCE = 1e-3  # of the largest logit

Exported = tuple[bytes, Classifier]  # the file, and the function that it computes once it is opened again


def export_portable(weights: Weights, out: Path, file_format: str) -> float:
    """Write the file, with a free batch size, once it is seen to give the model's logits. Returns the largest gap."""
    check_replaceable(out, [] if _is_our_archive(out) else [_PRODUCER])
    model = Wrapped(weights.build()).eval().requires_grad_(requires_grad=False)
    classes = weights.classes or numbered(weights.spec.classes)
    description = {"classes": list(classes), "input_shape": weights.sample_shape, "input": _input_in_words(weights)}
    exporter: Callable[..., Exported] = _as_onnx if file_format == "onnx" else _as_pt2
    content, reopened = exporter(_program(model, weights), description)
    with torch.no_grad():
        batches = [random_inputs(weights, count) for count in _BATCHES_CHECKED]
        gap = max(check_same_logits(reopened(x), model(x)) for x in batches)
    write_file(out, content)
    return gap


def check_same_logits(exported: Tensor, expected: Tensor) -> float:
    """The largest gap between an exported model's logits and the original's. More than rounding is refused."""
    gap = (exported - expected).abs().max().item()
    if not gap <= _TOLERANCE * max(expected.abs().max().item(), 1):
        raise UserError(f"The exported model's logits are up to {gap:.3g} off, so nothing was written.")
    return gap


def random_inputs(weights: Weights, count: int) -> Tensor:
    """A batch that the model can take, the same each time."""
    with forked_randomness(count):
        return torch.rand(count, *weights.sample_shape)


def _input_in_words(weights: Weights) -> str:
    if len(weights.sample_shape) != 3:
        return "float32 [batch, *input_shape], in the units of the training data"
    return "float32 [batch, channels, height, width] in [0, 1], RGB or grey; the model normalises for itself"


def _program(model: nn.Module, weights: Weights) -> Any:
    try:
        with _quietly():
            return torch.export.export(
                model, (random_inputs(weights, 3),), dynamic_shapes=({0: torch.export.Dim.AUTO},)
            )
    except Exception as error:
        raise UserError(f"torch.export cannot trace {weights.spec.name}. {first_line(error)}") from error


def _as_pt2(program: Any, description: dict[str, Any]) -> Exported:
    file = io.BytesIO()
    with _quietly():
        torch.export.save(program, file, extra_files={_DESCRIPTION_FILE: json.dumps(description)})
        return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def _as_onnx(program: Any, description: dict[str, Any]) -> Exported:
    with needs_extra("onnx"):
        import onnxruntime
        import onnxscript  # noqa: F401  (torch's exporter needs it)

    try:
        with _quietly():
            names = {"input_names": ["input"], "output_names": ["logits"]}
            exported: Any = torch.onnx.export(program, dynamo=True, verbose=False, **names)  # type: ignore[arg-type]
    except torch.onnx.OnnxExporterError as error:
        raise UserError(f"The model has no form in ONNX; try --format pt2. {first_line(error)}") from error
    proto = exported.model_proto
    proto.producer_name = _PRODUCER
    for key, value in description.items():
        proto.metadata_props.add(key=key, value=json.dumps(value))
    content = proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda x: torch.from_numpy(session.run(None, {"input": x.numpy()})[0])


def _is_our_archive(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(_DESCRIPTION_FILE) for name in archive.namelist())


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters remark on their own internals. Their result is checked instead."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)
