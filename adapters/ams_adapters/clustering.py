"""AdvCL's pseudo-labels: k-means, by scikit-learn, on an encoder's features."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ams_adapters.extras import needs_extra
from ams_addon.contract.errors import UserError
from ams_addon.contract.options import Count, Natural, check_option, checked

with needs_extra("all"):
    from sklearn.cluster import KMeans
    from threadpoolctl import threadpool_limits

__all__ = ["cluster_features"]

logger = logging.getLogger("ams")

MIN_IMAGES_PER_CLUSTER = 10


@checked
def cluster_features(features: Tensor, counts: Sequence[int] = (2, 10, 50, 100, 500), seed: Natural = 0) -> Tensor:
    """Pseudo-labels, [images, counts], from features [images, width]. A count shrinks to leave ten images a cluster.

    Example:
        objective = AdvCL(PGD(steps=5), cluster_features(encoder.features(x)))
    """
    check_option("counts", tuple(counts), tuple[Count, ...])
    if features.ndim != 2 or len(features) < 2 or not counts:
        raise UserError(f"Expected features [images, width] and some counts, not {tuple(features.shape)} and {counts}.")
    feasible = [min(count, max(2, len(features) // MIN_IMAGES_PER_CLUSTER)) for count in counts]
    if feasible != list(counts):
        logger.warning("%d images are too few for %s clusters; using %s.", len(features), list(counts), feasible)
    points = F.normalize(features.detach().float().cpu(), dim=1).numpy()
    with threadpool_limits(1):  # with more, the order of a sum and so the clusters can change between runs
        columns = [KMeans(count, n_init=1, random_state=seed).fit_predict(points) for count in feasible]
    return torch.from_numpy(np.stack(columns, axis=1)).long()
