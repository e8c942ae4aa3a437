"""TRADES (Zhang et al., 2019)."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ams_addon.attacks import PGD, ThreatModel
from ams_addon.contract.logits import Classifier
from ams_addon.contract.options import NonNegative, checked
from ams_addon.loss import kl_divergence
from ams_addon.methods.objectives.pgd import PGDAT, AttackFunction
from ams_addon.runtime.engine import AttackMode
from ams_addon.training import Batch, Result, Traits


class TRADES(PGDAT, key="trades"):
    """Clean cross-entropy plus β·KL(clean ‖ adversarial), with gradient through both sides (Zhang et al., 2019).

    Our PGD maximises that KL. Under ℓ2 its default step is 2ε / steps, as in the authors' code. See `PGDAT`.
    """

    traits = Traits(attacks=1, passes=7)
    supervised = "logits_clean"

    @checked
    def __init__(
        self,
        attack: PGD | AttackFunction,
        beta: NonNegative = 6.0,
        *,
        attack_mode: AttackMode = "eval",
        threat: ThreatModel | None = None,
    ) -> None:
        if isinstance(attack, PGD) and attack.threat.norm == "L2" and attack.step_size is None and attack.threat.eps:
            attack = replace(attack, step_size=2 * attack.threat.eps / max(attack.steps, 1))
        super().__init__(attack, attack_mode=attack_mode, threat=threat)
        self.beta = beta

    def attack_target(self, model: Classifier, batch: Batch) -> Callable[[Tensor], Tensor]:
        """The KL from the clean prediction, which stays fixed."""
        with torch.no_grad():
            log_clean = model(batch.x).log_softmax(1)
        return lambda logits: self.beta * kl_divergence(log_clean, logits.log_softmax(1))

    def forward(self, batch: Batch) -> Result:
        """Two training passes, the clean one first."""
        clean = self.step.engine(batch.x)
        adversarial = self.step.engine(batch["x_adv"])
        result = self.supervised_result(batch, logits_clean=clean, logits_adv=adversarial)
        result.terms["kl"] = self.beta * kl_divergence(clean.log_softmax(1), adversarial.log_softmax(1)).mean()
        return result
