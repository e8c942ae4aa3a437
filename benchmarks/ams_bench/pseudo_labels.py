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
from torch.nn import functional as F

from ams_adapters.networks import ModelSpec
from ams_adapters.weights import read_weights
from ams_addon.training import Pool, ranks
from ams_addon.training.batches import read_batches
from ams_addon.training.checkpoint import load_tensors, save_tensors
from ams_bench.config import PARTS, Config, make_config
from ams_bench.data import Dataset
from ams_bench.data.arrays import read_npz
from ams_bench.data.cache import cache_folder, digest
from ams_bench.progress import say
from ams_bench.runs import Run

MIN_IMAGES_PER_CLUSTER = 10
SIMCLR_SHARE_OF_EPOCHS = 0.5
Train = Callable[[Config, Path], Run]


def deviation(config: Config) -> str | None:
    if config.method == "advcl" and config.pseudo_labels.source == "simclr":
        return "Pseudo-labels come from SimCLR on the same images; the AdvCL paper uses an ImageNet encoder."
    return None


def make_pseudo_labels(config: Config, dataset: Dataset, pool: Pool, device: torch.device, train: Train) -> Tensor:
    """[images of `pool`, heads]. The held-out images are not in `pool`, so they are never clustered."""
    source = config.pseudo_labels.source
    if source != "simclr" and not source.startswith("timm/"):
        given = _read_given(Path(source).expanduser(), len(dataset.train))[pool.rows]
        return torch.from_numpy(given).long() if given.dtype.kind in "iu" else cluster(torch.from_numpy(given), config)

    simclr = _simclr_config(config)
    identity = simclr.settings() | {"data": None} if source == "simclr" else source
    folder = cache_folder("pseudo-labels", digest(dataset.fingerprint, np.asarray(pool.rows).tolist(), identity))
    cached = folder / f"labels-{digest(config.pseudo_labels.counts, config.seed)}.pt"
    first_rank = ranks.rank() == 0
    with FileLock(folder / "lock") if first_rank else nullcontext():  # a paired run waits, then finds them cached
        labels = ranks.gather_objects(load_tensors(cached) if first_rank and cached.exists() else None)[0]
        if labels is None:
            encoder = _simclr_encoder(simclr, folder, train) if source == "simclr" else _timm_encoder(source, dataset)
            if first_rank:
                save_tensors(labels := cluster(_features(encoder, pool, device), config), cached)
            labels = ranks.gather_objects(labels)[0]
    return labels


def cluster(features: Tensor, config: Config) -> Tensor:
    from sklearn.cluster import KMeans
    from threadpoolctl import threadpool_limits

    wanted = list(config.pseudo_labels.counts)
    counts = [min(count, max(2, len(features) // MIN_IMAGES_PER_CLUSTER)) for count in wanted]
    if counts != wanted:
        say(f"{len(features)} images are too few for {wanted} clusters; using {counts}.")
    points = F.normalize(features.float(), dim=1).numpy()
    with threadpool_limits(1):  # with more, the order of a sum and so the clusters can change between runs
        columns = [KMeans(count, n_init=1, random_state=config.seed).fit_predict(points) for count in counts]
    return torch.from_numpy(np.stack(columns, axis=1)).long()


def _simclr_config(config: Config) -> Config:
    epochs = math.ceil(config.epochs * SIMCLR_SHARE_OF_EPOCHS)
    settings = {key: value for key, value in config.settings().items() if key not in (*PARTS, "advcl", "pseudo_labels")}
    return make_config(settings | {"method": "simclr", "epochs": epochs})


def _simclr_encoder(config: Config, folder: Path, train: Train) -> nn.Module:
    say(f"Pseudo-labels need an encoder first: {config.epochs} epoch(s) of plain SimCLR.")
    state, spec, _ = read_weights(train(config, folder / "simclr").weights("final"))
    assert spec is not None
    encoder = spec.build()
    encoder.load_state_dict(state)
    return encoder


def _timm_encoder(source: str, dataset: Dataset) -> nn.Module:
    """At ImageNet's resolution, for which the weights were trained."""
    encoder: Any = ModelSpec(source, image_size=224, channels=dataset.image_shape[0]).build(pretrained=True)
    encoder.resize = encoder.resize or 224
    return encoder


@torch.no_grad()
def _features(encoder: Any, pool: Pool, device: torch.device) -> Tensor:
    encoder.to(device).eval()
    batches = read_batches(pool.to(device), list(torch.arange(len(pool)).split(128)), device, augment=None)
    return torch.cat([encoder.features(batch.x).cpu() for batch in batches])


def _read_given(path: Path, count: int) -> np.ndarray:
    """Integers are labels, with a column per head; floats are features."""
    if not path.is_file():
        raise FileNotFoundError(f"pseudo_labels.source is 'simclr', 'timm/NAME' or a file, and there is no {path}.")
    arrays = list(read_npz(path).values()) if path.suffix.lower() == ".npz" else [np.load(path)]
    if any(array.ndim not in (1, 2) or len(array) != count or array.dtype.kind not in "iuf" for array in arrays):
        raise ValueError(f"{path} must hold numbers, with one row for each of the {count} training images.")
    given = np.column_stack(arrays)
    if not np.isfinite(given).all() or (given.dtype.kind in "iu" and not -1 <= given.min() <= given.max() < count):
        raise ValueError(f"{path} holds NaN, or labels outside -1 (ignored) to {count - 1}.")
    return given.astype(np.int64) if given.dtype.kind in "iu" else given
