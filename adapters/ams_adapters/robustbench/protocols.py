"""RobustBench's ImageNet and common-corruption protocols, from local files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ams_adapters.robustbench.release import package_folder
from ams_adapters.robustbench.sources import ModelSource, load_source
from ams_addon.contract.errors import UserError, unknown
from ams_addon.contract.labels import class_indices
from ams_addon.contract.options import Count, checked
from ams_addon.evaluation.model import PreparedModel
from ams_addon.isolation import forked_randomness

CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
SEVERITIES = 5
PREPROCESSINGS = ("Res256Crop224", "BicubicRes256Crop224", "Crop288", "Res224")


@checked
def imagenet_test_set(
    folder: str | Path, images: Count | None = None, preprocessing: str = "Res256Crop224"
) -> tuple[Tensor, Tensor]:
    """RobustBench's fixed 5,000 images, from `folder/WNID/*.JPEG`: uint8 N×3×H×W, and their labels.

    The list comes with RobustBench's package. `images` takes only the first so many.
    """
    from torchvision.datasets.folder import pil_loader  # slow to import

    prepare = _imagenet_transform(preprocessing)
    lists = package_folder() / "helper_files"
    labels = json.loads((lists / "imagenet_class_to_id_map.json").read_bytes())
    names = (lists / "imagenet_test_image_ids.txt").read_text().split()[:images]
    x = torch.stack([prepare(pil_loader(Path(folder) / name)) for name in names])
    return x, torch.tensor([labels[name.partition("/")[0]] for name in names])


@checked
def evaluate_corruptions(
    model: ModelSource, folder: str | Path, images: Count | None = None, *, zoo_dataset: str = "cifar10"
) -> dict[str, list[float]]:
    """Accuracy for each of the 15 corruptions at each of five severities. RobustBench ranks by the mean of all 75.

    `folder` is CIFAR-10-C or CIFAR-100-C (`labels.npy` and a file per corruption), or ImageNet-C. `images` takes only
    the first so many of each.
    """
    folder = Path(folder)
    missing = [name for name in CORRUPTIONS if not (folder / name).exists() and not (folder / f"{name}.npy").exists()]
    if missing:
        raise UserError(f"{folder} lacks {len(missing)} of the 15 corruptions, such as {missing[0]}.")
    module = load_source(model, "corruptions", zoo_dataset)
    sample, _ = next(_severities(folder, CORRUPTIONS[0], images=8))
    with forked_randomness(), PreparedModel(module, sample) as prepared:

        def accuracy(x: Tensor, y: Tensor) -> float:
            predicted = prepared.logits(x).argmax(1).cpu()
            return (predicted == class_indices(y, prepared.classes)).double().mean().item()

        return {name: [accuracy(x, y) for x, y in _severities(folder, name, images)] for name in CORRUPTIONS}


def _imagenet_transform(preprocessing: str) -> Any:
    from torchvision import transforms

    if preprocessing not in PREPROCESSINGS:
        raise unknown("preprocessing", preprocessing, PREPROCESSINGS)
    steps = {
        "Res256Crop224": [transforms.Resize(256), transforms.CenterCrop(224)],
        "BicubicRes256Crop224": [
            transforms.Resize(256, transforms.InterpolationMode.BICUBIC),
            transforms.CenterCrop(224),
        ],
        "Crop288": [transforms.CenterCrop(288)],
        "Res224": [transforms.Resize((224, 224))],
    }
    return transforms.Compose([*steps[preprocessing], transforms.PILToTensor()])


def _severities(folder: Path, name: str, images: int | None) -> Iterator[tuple[Tensor, Tensor]]:
    if (folder / name).is_dir():
        for severity in range(1, SEVERITIES + 1):
            yield imagenet_test_set(folder / name / str(severity), images, "Res224")
        return
    labels = np.load(folder / "labels.npy")
    for block in np.split(np.load(folder / f"{name}.npy", mmap_mode="r"), SEVERITIES):
        x = torch.from_numpy(np.array(block[:images])).permute(0, 3, 1, 2)
        yield x, torch.from_numpy(labels[: len(x)].astype(np.int64))
