"""Classifies files and folders, prepared as the model's training images were."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ams_adapters.datasets.arrays import as_signals, make_pool, map_npy
from ams_adapters.datasets.classes import numbered
from ams_adapters.datasets.dataset import Reading
from ams_adapters.datasets.folders import report_unused
from ams_adapters.datasets.images import Decoder, ImageFiles, image_files
from ams_adapters.weights.ours import Weights
from ams_addon.contract.errors import UserError
from ams_addon.contract.inputs import as_floats
from ams_addon.contract.logits import predict_in_chunks
from ams_addon.data.augment import with_channels
from ams_addon.runtime.engine import Engine
from ams_bench.devices import start_device
from ams_bench.output.tables import Table

SIGNATURE = ("file", "class", "probability")
_FILES_AT_ONCE = 64


@dataclass
class Predictions:
    """A table of files, classes and probabilities in percent; and a message for each file that could not be read."""

    table: Table = field(default_factory=lambda: Table(list(SIGNATURE), []))
    failures: list[str] = field(default_factory=list)


def predict(weights: Weights, paths: Sequence[Path], top: int = 1) -> Predictions:
    """The `top` likeliest classes of each image, at any depth of a folder, and of each row of an `.npy` file."""
    for path in paths:
        if not path.exists():
            raise UserError(f"There is no file or folder {path}.")
    device = start_device()
    model = Engine(weights.build().to(device))
    classes = weights.classes or numbered(weights.spec.classes)
    predictions = Predictions()
    for names, x in _batches(weights, paths, predictions.failures):
        logits = predict_in_chunks(lambda chunk: model(as_floats(chunk)), x, _FILES_AT_ONCE, device)
        probabilities, labels = logits.softmax(1).topk(min(top, len(classes)))
        for name, shares, likeliest in zip(names, probabilities.tolist(), labels.tolist(), strict=True):
            predictions.table.rows += [
                [name, classes[label], 100 * share] for label, share in zip(likeliest, shares, strict=True)
            ]
    return predictions


def _batches(weights: Weights, paths: Sequence[Path], failures: list[str]) -> Iterator[tuple[list[str], Tensor]]:
    shape = weights.sample_shape
    files = []
    for path in paths:
        if path.suffix.lower() == ".npy":
            x = _rows_of(path, weights)
            yield [f"{path}[{row}]" for row in range(len(x))], x
        elif len(shape) != 3:
            raise UserError(f"The model takes rows shaped {shape}, not images. Give them in an .npy file.")
        else:
            files += _images_in(path)

    decoder = Decoder(files, weights.pixel_range)
    for start in range(0, len(files), _FILES_AT_ONCE):
        images = {}
        for file in files[start : start + _FILES_AT_ONCE]:
            try:
                images[file] = ImageFiles([file], shape[1:], decoder).pixels(file)
            except UserError as error:
                failures.append(str(error))
        if images:
            x = torch.from_numpy(np.stack(list(images.values()))).permute(0, 3, 1, 2)
            yield list(images), with_channels(x, shape[0])


def _images_in(path: Path) -> list[str]:
    if not path.is_dir():
        return [str(path)]
    files = image_files(path)
    report_unused(path, files)
    if not files:
        raise UserError(f"{path} holds no images that we can read.")
    return files


def _rows_of(path: Path, weights: Weights) -> Tensor:
    shape = weights.sample_shape
    array = np.array(map_npy(path))
    if len(shape) == 3:
        return with_channels(
            make_pool(array, None, str(path), Reading(shape[1:], None, weights.pixel_range)).images, shape[0]
        )
    if array.shape[1:] != shape:
        raise UserError(f"{path} is shaped {array.shape}, and the model takes rows shaped {shape}.")
    return as_signals(array, str(path))
