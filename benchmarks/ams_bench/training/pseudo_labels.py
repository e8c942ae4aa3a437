"""AdvCL's pseudo-labels: given, or k-means on given features, a timm encoder's, or those of a SimCLR run."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor, nn

from ams_adapters.cache import cache_folder
from ams_adapters.datasets import Dataset
from ams_adapters.datasets.arrays import map_npy
from ams_adapters.datasets.npz import read_npz
from ams_adapters.networks import ModelSpec
from ams_addon.contract.errors import UserError
from ams_addon.data.pool import Pool, read_batches
from ams_addon.methods.advcl import SimCLR
from ams_addon.runtime import ranks
from ams_addon.storage.digest import digest
from ams_addon.storage.files import load_tensors, save_tensors
from ams_bench.output.progress import say
from ams_bench.recipes.schema import Config, make_config
from ams_bench.runs.folder import Run
from ams_bench.training.inputs import GatheredInputs

Train = Callable[[Config, Path, Dataset], Run]

SIMCLR_SHARE_OF_EPOCHS = 0.5
_IMAGENET_SIZE = 224


def deviations(config: Config) -> list[str]:
    """Where the pseudo-labels depart from the AdvCL paper."""
    if config.objective.traits.needs_pseudo_labels and config.pseudo_labels.source == SimCLR.key:
        return ["Pseudo-labels come from SimCLR on the same images; the AdvCL paper uses an ImageNet encoder."]
    return []


def make_pseudo_labels(
    config: Config, dataset: Dataset, gathered: GatheredInputs, device: torch.device, train: Train
) -> Tensor:
    """[training images, heads]. The held-out images are not among those, so they are never clustered."""
    pool = gathered.inputs.train
    settings = config.pseudo_labels
    if settings.file is not None:
        given = torch.from_numpy(_read_given(settings.file, len(dataset.training_set()))[_rows_of(pool, dataset)])
        return _cluster(given, config) if given.is_floating_point() else given

    simclr = _simclr_config(config) if settings.source == SimCLR.key else None
    encoder_identity = settings.source if simclr is None else [simclr.deciding_settings(), gathered.contents]
    folder = cache_folder("pseudo-labels", digest(dataset.fingerprint, pool.ids()[:, 0], encoder_identity))
    cached = folder / f"labels-{digest(settings.counts, config.seed)}.pt"
    is_first = ranks.rank() == 0
    with FileLock(folder / "lock") if is_first else nullcontext():  # a paired run waits, then finds them cached
        labels = ranks.gather_objects(load_tensors(cached) if is_first and cached.exists() else None)[0]
        if labels is not None:
            return labels
        if simclr is None:
            encoder = _timm_encoder(settings.source, channels=dataset.input_shape[0])
        else:
            say(f"Pseudo-labels need an encoder first: {simclr.epochs} epoch(s) of plain SimCLR.")
            encoder = train(simclr, folder / "simclr", dataset).weights("final").build()
        if is_first:
            labels = _cluster(_features(encoder, pool, device), config)
            save_tensors(labels, cached)
        return ranks.gather_objects(labels)[0]


def _cluster(features: Tensor, config: Config) -> Tensor:
    from ams_adapters.clustering import cluster_features  # scikit-learn is slow to import

    return cluster_features(features, config.pseudo_labels.counts, config.seed)


def _rows_of(pool: Pool, dataset: Dataset) -> np.ndarray:
    """The places of the pool's images within the training set."""
    whole = dataset.training_set()
    rows = np.asarray(pool.rows)
    return rows if whole.rows is None else np.searchsorted(whole.rows, rows)


def _simclr_config(config: Config) -> Config:
    dropped = (*config.parts, config.method, "pseudo_labels")
    settings = {key: value for key, value in config.settings().items() if key not in dropped}
    return make_config(settings | {"method": SimCLR.key, "epochs": math.ceil(config.epochs * SIMCLR_SHARE_OF_EPOCHS)})


def _timm_encoder(source: str, channels: int) -> nn.Module:
    """At ImageNet's resolution, for which the weights were trained."""
    encoder: Any = ModelSpec(source, image_size=_IMAGENET_SIZE, channels=channels).build(pretrained=True)
    encoder.resize = encoder.resize or _IMAGENET_SIZE
    return encoder


@torch.no_grad()
def _features(encoder: Any, pool: Pool, device: torch.device) -> Tensor:
    encoder.to(device).eval()
    batches = read_batches(pool.to(device), list(torch.arange(len(pool)).split(128)), device, augment=None)
    return torch.cat([encoder.features(batch.x).cpu() for batch in batches])


def _read_given(path: Path, count: int) -> np.ndarray:
    """Integers are labels, with a column per head; floats are features."""
    arrays = list(read_npz(path).values()) if path.suffix.lower() == ".npz" else [map_npy(path)]
    fits = (array.ndim in (1, 2) and len(array) == count and array.dtype.kind in "iuf" for array in arrays)
    if not arrays or not all(fits):
        raise UserError(f"{path} must hold numbers, with one row for each of the {count} training images.")
    given = np.column_stack(arrays)
    are_labels = given.dtype.kind in "iu"
    if not np.isfinite(given).all() or (are_labels and not -1 <= given.min() <= given.max() < count):
        raise UserError(f"{path} holds NaN, or labels outside -1 (ignored) to {count - 1}.")
    return given.astype(np.int64 if are_labels else np.float32)
