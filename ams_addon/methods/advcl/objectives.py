"""The pre-training objectives. Both take unaugmented batches and make their own views."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ams_addon.attacks import PGD, ThreatModel
from ams_addon.contract.errors import UserError
from ams_addon.contract.options import NonNegative, Positive, checked
from ams_addon.data.augment import contrastive_view, crop_and_flip
from ams_addon.methods.advcl.contrast import contrastive_loss, high_frequencies
from ams_addon.methods.advcl.model import ClusterView, ContrastiveModel
from ams_addon.methods.advcl.tribn import Branch
from ams_addon.training import Batch, Objective, Result, Traits
from ams_addon.training.parts import DistillationInputs

_NORMAL_VIEWS = ("x_1", "x_2", "x_high")
_UNLABELLED = -100


class SimCLR(Objective, key="simclr"):
    """The contrastive loss between two augmented views, with no attack (Chen et al., 2020)."""

    traits = Traits(needs_labels=False, passes=6, communicates=True)

    @checked
    def __init__(self, temperature: Positive = 0.5) -> None:
        self.temperature = temperature
        self.threat = ThreatModel(eps=0)

    def craft(self, batch: Batch) -> dict[str, Tensor]:
        """The two views, "x_1" and "x_2"."""
        return {"x_1": contrastive_view(batch.x), "x_2": contrastive_view(batch.x)}

    def forward(self, batch: Batch) -> Result:
        """A training pass for each view."""
        projections = [self.step.engine(batch[name]) for name in ("x_1", "x_2")]
        return Result(batch, {}, {"contrastive": contrastive_loss(projections, self.temperature)})


class AdvCL(SimCLR, key="advcl"):
    """Contrast between an adversarial, two augmented and a high-frequency view, plus adversarial cluster prediction.

    Args:
        attack: used for both perturbations.
        pseudo_labels: [samples, heads], by data-set index; -1 is ignored.
        temperature: of the contrastive loss.
        cluster_weight: the weight of the cluster term, AMS's share of it included.
        radius: the frequency below which the high-frequency view is empty.
    """

    traits = Traits(needs_labels=False, attacks=2, passes=18, communicates=True, needs_pseudo_labels=True)

    @checked
    def __init__(
        self,
        attack: PGD,
        pseudo_labels: Tensor,
        temperature: Positive = 0.5,
        cluster_weight: NonNegative = 0.2,
        radius: NonNegative = 8.0,
    ) -> None:
        super().__init__(temperature)
        self.attack = attack
        self.threat = attack.threat
        self.pseudo_labels = pseudo_labels.long().masked_fill(pseudo_labels < 0, _UNLABELLED)
        self.cluster_weight = cluster_weight
        self.radius = radius

    def setup(self) -> None:
        """Check that the model has a head for each column of pseudo-labels."""
        model = self.step.model
        if not isinstance(model, ContrastiveModel) or len(model.cluster_counts) != self.pseudo_labels.shape[1]:
            raise UserError("AdvCL needs a ContrastiveModel with one cluster count per column of pseudo-labels.")
        self._heads = model.cluster_counts
        self.pseudo_labels = self.pseudo_labels.to(self.step.device)

    def prepare(self, batch: Batch) -> None:
        """Look up the batch's pseudo-labels."""
        batch.extras["pseudo_labels"] = self.pseudo_labels[batch.indices]

    def craft(self, batch: Batch) -> dict[str, Tensor]:
        """The three unperturbed views, "x_contrastive" against the contrast, and "x_adv" against the clusters."""
        base = crop_and_flip(batch.x)
        views = super().craft(batch) | {"x_high": high_frequencies(base, self.radius)}
        with self.step.engine.for_attack("batch") as model:
            with torch.no_grad():  # these three do not change during the attack
                anchors = [model(views[name], Branch.NORMAL) for name in _NORMAL_VIEWS]

            def contrast_at(x: Tensor) -> Tensor:
                return contrastive_loss([model(x, Branch.CONTRASTIVE), *anchors], self.temperature)

            def clusters_at(x: Tensor) -> Tensor:
                return self._cluster_loss(model(x, Branch.CLUSTER), batch)

            views["x_contrastive"] = self.attack.maximise(contrast_at, base, check=False)
            views["x_adv"] = self.attack.maximise(clusters_at, base, check=False)
        return views

    def forward(self, batch: Batch) -> Result:
        """A training pass for each of the five views, through its own BatchNorm branch."""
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
        """The model as a classifier of pseudo-labels."""
        return ClusterView(self.step.model)

    def distillation_inputs(self, result: Result) -> DistillationInputs:
        """Each cluster head is distilled by itself."""
        batch = result.batch
        logits = result.outputs["logits_adv"]
        return DistillationInputs(batch["x_adv"], logits, batch["pseudo_labels"], self._heads, self.cluster_weight)

    def _cluster_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        losses = []
        for head, labels in zip(logits.split(self._heads, dim=1), batch["pseudo_labels"].T, strict=True):
            labelled = (labels != _UNLABELLED).sum().clamp(min=1)
            losses.append(F.cross_entropy(head, labels, reduction="sum") / labelled)
        return torch.stack(losses).mean()
