"""RobustBench's ImageNet and common-corruption protocols, from local files."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ams_adapters.robustbench.release import package_folder
from ams_adapters.robustbench.subject import ModelSource, Subject, load_source
from ams_adapters.suggest import unknown
from ams_addon.isolation import forked_randomness
from ams_addon.training.batches import as_floats

CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
SEVERITIES = 5
PREPROCESSINGS = ("Res256Crop224", "BicubicRes256Crop224", "Crop288", "Res224")


def imagenet_test_set(
    folder: str | Path, images: int | None = None, preprocessing: str = "Res256Crop224"
) -> tuple[Tensor, Tensor]:
    """RobustBench's fixed 5,000 images, from `folder/WNID/*.JPEG`, as uint8. The list comes with its package."""
    from torchvision import transforms
    from torchvision.datasets.folder import pil_loader

    if preprocessing not in PREPROCESSINGS:
        raise unknown("preprocessing", preprocessing, PREPROCESSINGS)
    resampling = transforms.InterpolationMode("bicubic" if preprocessing.startswith("Bicubic") else "bilinear")
    steps = {"Crop288": [transforms.CenterCrop(288)], "Res224": [transforms.Resize((224, 224))]}.get(
        preprocessing, [transforms.Resize(256, resampling), transforms.CenterCrop(224)]
    )
    prepare, lists = transforms.Compose([*steps, transforms.PILToTensor()]), package_folder() / "helper_files"
    numbers = json.loads((lists / "imagenet_class_to_id_map.json").read_bytes())
    names = (lists / "imagenet_test_image_ids.txt").read_text().split()[:images]
    x = torch.stack([prepare(pil_loader(Path(folder) / name)) for name in names])
    return x, torch.tensor([numbers[name.partition("/")[0]] for name in names])


def evaluate_corruptions(
    model: ModelSource, folder: str | Path, images: int | None = None, *, zoo_dataset: str = "cifar10"
) -> dict[str, list[float]]:
    """Accuracy for each of the 15 corruptions at each severity. RobustBench ranks by the mean of all 75.

    `folder` is CIFAR-10-C or CIFAR-100-C (`labels.npy` and a file per corruption), or ImageNet-C.
    """
    folder = Path(folder)
    if missing := [name for name in CORRUPTIONS if not any((folder / (name + end)).exists() for end in ("", ".npy"))]:
        raise FileNotFoundError(f"{folder} lacks {len(missing)} of the 15 corruptions, such as {missing[0]}.")
    module, accuracy = load_source(model, "corruptions", zoo_dataset), {}
    sample = as_floats(next(_severities(folder, CORRUPTIONS[0], 8))[0])
    with forked_randomness(), Subject(module, sample, None, None) as subject:

        def score(x: Tensor, y: Tensor) -> float:
            logits = [subject.logits(as_floats(chunk.to(subject.device))) for chunk in x.split(subject.batch_size)]
            return (torch.cat(logits).argmax(1).cpu() == y).double().mean().item()

        for name in CORRUPTIONS:
            accuracy[name] = [score(x, y) for x, y in _severities(folder, name, images)]
    return accuracy


def _severities(folder: Path, name: str, images: int | None) -> Iterator[tuple[Tensor, Tensor]]:
    if (folder / name).is_dir():
        for severity in range(1, SEVERITIES + 1):
            yield imagenet_test_set(folder / name / str(severity), images, "Res224")
        return
    stacked, labels = np.load(folder / f"{name}.npy", mmap_mode="r"), np.load(folder / "labels.npy")
    for block in np.split(stacked, SEVERITIES):
        x = torch.from_numpy(np.array(block[:images])).permute(0, 3, 1, 2)
        yield x, torch.from_numpy(labels[: len(x)].astype(np.int64))
