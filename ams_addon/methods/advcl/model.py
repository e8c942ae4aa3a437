"""An encoder with the heads that pre-training needs."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ams_addon.methods.advcl.tribn import Branch, from_tribn, to_tribn, use_branch


class ContrastiveModel(nn.Module):
    """Adds a projection head to `network`, whose `features(x)` has `width` columns.

    With `cluster_counts` it is AdvCL's model: the network is converted to TriBN and gains a linear head per count.
    """

    def __init__(self, network: nn.Module, width: int, cluster_counts: Sequence[int] = ()) -> None:
        super().__init__()
        self.cluster_counts = list(cluster_counts)
        self.network: Any = to_tribn(network) if cluster_counts else network
        self.projection = nn.Sequential(nn.Linear(width, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Linear(512, 128))
        self.clusters = nn.Linear(width, sum(cluster_counts)) if cluster_counts else nn.Identity()

    def forward(self, x: Tensor, branch: int = Branch.NORMAL) -> Tensor:
        """The projection; through the cluster branch, the logits of all cluster heads side by side."""
        use_branch(self.network, branch)
        features = self.network.features(x)
        return self.clusters(features) if branch == Branch.CLUSTER else self.projection(features)

    def encoder(self) -> nn.Module:
        """A plain copy of the network for fine-tuning, with the contrastive branch's BatchNorm."""
        return from_tribn(self.network, Branch.CONTRASTIVE)


class ClusterView(nn.Module):
    """The model as a classifier of pseudo-labels, which is what AMS's teachers copy."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        """The logits of all cluster heads side by side, [batch, clusters]."""
        return self.model(x, Branch.CLUSTER)
