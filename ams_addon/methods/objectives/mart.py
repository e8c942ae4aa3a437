"""Misclassification-aware adversarial training (Wang et al., 2020)."""

from ams_addon.attacks import PGD, ThreatModel
from ams_addon.contract.options import NonNegative, checked
from ams_addon.loss import kl_divergence
from ams_addon.methods.objectives.pgd import PGDAT, AttackFunction
from ams_addon.runtime.engine import AttackMode
from ams_addon.training import Batch, Result, Traits


class MART(PGDAT, key="mart"):
    """Boosted cross-entropy, plus β times a KL that counts most where the clean image is misclassified.

    The other arguments are those of `PGDAT`.
    """

    traits = Traits(attacks=1, passes=6)

    @checked
    def __init__(
        self,
        attack: PGD | AttackFunction,
        beta: NonNegative = 5.0,
        *,
        attack_mode: AttackMode = "eval",
        threat: ThreatModel | None = None,
    ) -> None:
        super().__init__(attack, attack_mode=attack_mode, threat=threat)
        self.beta = beta

    def forward(self, batch: Batch) -> Result:
        """Two training passes, the clean one first. The small constants are those of the authors' code."""
        clean = self.step.engine(batch.x)
        adversarial = self.step.engine(batch["x_adv"])
        result = self.supervised_result(batch, logits_clean=clean, logits_adv=adversarial)
        label = batch.labels[:, None]
        likeliest_wrong = adversarial.softmax(1).scatter(1, label, 0.0).amax(1)
        clean_error = 1.0000001 - clean.softmax(1).gather(1, label)[:, 0]
        divergence = kl_divergence(clean.log_softmax(1), adversarial.log_softmax(1))
        result.terms["boost"] = -(1.0001 - likeliest_wrong).log().mean()
        result.terms["kl"] = self.beta * (clean_error * divergence).mean()
        return result
