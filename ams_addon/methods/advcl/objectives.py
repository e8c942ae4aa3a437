"""The pre-training objectives. Both take unaugmented batches and make their own views."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ams_addon.attacks import PGD, ThreatModel
from ams_addon.methods.advcl.contrast import contrastive_loss, high_frequencies
from ams_addon.methods.advcl.model import ClusterView, ContrastiveModel
from ams_addon.methods.advcl.tribn import Branch
from ams_addon.training import Batch, Objective, Result, ranks
from ams_addon.training.augment import contrastive_view, crop_and_flip
from ams_addon.training.parts import Lesson

_NORMAL_VIEWS = ("x_1", "x_2", "x_high")
_UNLABELLED = -100


class SimCLR(Objective, key="simclr"):
    """The contrastive loss between two augmented views, with no attack."""

    def __init__(self, temperature: float = 0.5) -> None:
        self.temperature, self.threat = temperature, ThreatModel(eps=0)

    def capturable(self) -> bool:
        return ranks.world_size() == 1

    def craft(self, batch: Batch) -> dict[str, Tensor]:
        return {"x_1": contrastive_view(batch.x), "x_2": contrastive_view(batch.x)}

    def forward(self, batch: Batch) -> Result:
        projections = [self.step.engine(batch[name]) for name in ("x_1", "x_2")]
        return Result(batch, {}, {"contrastive": contrastive_loss(projections, self.temperature)})


class AdvCL(SimCLR, key="advcl"):
    """Contrast between an adversarial, two augmented and a high-frequency view, plus adversarial cluster prediction.

    Args:
        attack: used for both perturbations.
        pseudo_labels: [samples, heads], by data-set index; -1 is ignored.
        cluster_weight: the weight of the cluster term, AMS's share of it included.
        radius: the frequency below which the high-frequency view is empty.
    """

    def __init__(
        self,
        attack: PGD,
        pseudo_labels: Tensor,
        temperature: float = 0.5,
        cluster_weight: float = 0.2,
        radius: float = 8.0,
    ) -> None:
        super().__init__(temperature)
        self.attack, self.threat, self.cluster_weight, self.radius = attack, attack.threat, cluster_weight, radius
        self.pseudo_labels = pseudo_labels.long().masked_fill(pseudo_labels < 0, _UNLABELLED)

    def setup(self) -> None:
        model = self.step.model
        if not isinstance(model, ContrastiveModel) or len(model.cluster_counts) != self.pseudo_labels.shape[1]:
            raise ValueError("AdvCL needs a ContrastiveModel with one cluster count per column of pseudo-labels.")
        self._counts, self.pseudo_labels = model.cluster_counts, self.pseudo_labels.to(self.step.device)

    def prepare(self, batch: Batch) -> None:
        batch.extras["pseudo_labels"] = self.pseudo_labels[batch.indices]

    def craft(self, batch: Batch) -> dict[str, Tensor]:
        base = crop_and_flip(batch.x)
        views = super().craft(batch) | {"x_high": high_frequencies(base, self.radius)}
        with self.step.engine.frozen("batch") as model:
            with torch.no_grad():  # these three do not change during the attack
                anchors = [model(views[name], Branch.NORMAL) for name in _NORMAL_VIEWS]
            views["x_contrastive"] = self.attack.maximise(
                lambda x: contrastive_loss([model(x, Branch.CONTRASTIVE), *anchors], self.temperature), base
            )
            views["x_adv"] = self.attack.maximise(lambda x: self._cluster_loss(model(x, Branch.CLUSTER), batch), base)
        return views

    def forward(self, batch: Batch) -> Result:
        model = self.step.engine
        projections = [model(batch["x_contrastive"], Branch.CONTRASTIVE)]
        logits = model(batch["x_adv"], Branch.CLUSTER)
        projections += [model(batch[name], Branch.NORMAL) for name in _NORMAL_VIEWS]
        terms = {
            "contrastive": contrastive_loss(projections, self.temperature),
            "cluster": self.cluster_weight * self._cluster_loss(logits, batch),
        }
        return Result(batch, {"logits_adv": logits}, terms)

    def student(self) -> nn.Module:
        return ClusterView(self.step.model)

    def lesson(self, result: Result) -> Lesson:
        heads = list(result.outputs["logits_adv"].split(self._counts, dim=1))
        return Lesson(result.batch["x_adv"], heads, list(result.batch["pseudo_labels"].T), self.cluster_weight)

    def _cluster_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        losses = [
            F.cross_entropy(head, labels, reduction="sum") / (labels != _UNLABELLED).sum().clamp(min=1)
            for head, labels in zip(logits.split(self._counts, dim=1), batch["pseudo_labels"].T, strict=True)
        ]
        return torch.stack(losses).mean()
