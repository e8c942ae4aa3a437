"""The supervised objectives: PGD-AT, TRADES and MART."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from ams_addon.attacks import PGD, ThreatModel
from ams_addon.attacks.pgd import Classifier, cross_entropy
from ams_addon.loss import kl_divergence
from ams_addon.training import Batch, Objective, Result
from ams_addon.training.engine import AttackMode

Attack = Callable[[Tensor, Tensor], Tensor]


class PGDAT(Objective, key="pgd"):
    """Cross-entropy on adversarial examples (Madry et al., 2018).

    Args:
        attack: our PGD, or any `attack(x, y)` from another library, which then runs outside the CUDA graph.
        attack_mode: BatchNorm's mode during our PGD; see `Engine.frozen`.
        threat: for another library's attack, the threat model under which to validate.
    """

    def __init__(
        self, attack: PGD | Attack, *, attack_mode: AttackMode = "eval", threat: ThreatModel | None = None
    ) -> None:
        self.attack, self.attack_mode = attack, attack_mode
        self.threat = attack.threat if isinstance(attack, PGD) else threat or ThreatModel()

    def prepare(self, batch: Batch) -> None:
        if not isinstance(self.attack, PGD):
            batch.extras["x_adv"] = self.attack(batch.x, batch.labels).detach()

    def craft(self, batch: Batch) -> dict[str, Tensor]:
        if "x_adv" in batch.extras or not isinstance(self.attack, PGD):
            return {}
        with self.step.engine.frozen(self.attack_mode) as model:
            base_loss = self.attack_target(model, batch)

            def loss_at(x_adv: Tensor) -> Tensor:
                logits = model(x_adv)
                additions = (part.attack_loss(logits, batch) for part in self.step.parts)
                return sum((addition for addition in additions if addition is not None), base_loss(logits))

            return {"x_adv": self.attack.maximise(loss_at, batch.x)}

    def attack_target(self, model: Classifier, batch: Batch) -> Callable[[Tensor], Tensor]:
        """The per-sample loss that the attack maximises, as a function of the adversarial logits."""
        return lambda logits: cross_entropy(logits, batch.labels)

    def forward(self, batch: Batch) -> Result:
        return self.score(batch, self.step.engine(batch["x_adv"]))

    def score(self, batch: Batch, logits_adv: Tensor, **outputs: Tensor) -> Result:
        outputs["logits_adv"] = logits_adv
        accuracy = (logits_adv.argmax(1) == batch.labels).float().mean()
        terms = {"ce": F.cross_entropy(outputs[self.supervised], batch.labels)}
        return Result(batch, outputs, terms, {"train_robust": accuracy})


class TRADES(PGDAT, key="trades"):
    """Clean cross-entropy plus β·KL(clean ‖ adversarial), with gradient through both sides (Zhang et al., 2019)."""

    supervised = "logits_clean"

    def __init__(
        self,
        attack: PGD | Attack,
        beta: float = 6.0,
        *,
        attack_mode: AttackMode = "eval",
        threat: ThreatModel | None = None,
    ) -> None:
        if isinstance(attack, PGD) and attack.threat.norm == "L2" and attack.step_size is None and attack.threat.eps:
            attack = replace(attack, step_size=2 * attack.threat.eps / max(attack.steps, 1))
        super().__init__(attack, attack_mode=attack_mode, threat=threat)
        self.beta = beta

    def attack_target(self, model: Classifier, batch: Batch) -> Callable[[Tensor], Tensor]:
        with torch.no_grad():
            log_clean = model(batch.x).log_softmax(1)
        return lambda logits: self.beta * kl_divergence(log_clean, logits.log_softmax(1))

    def forward(self, batch: Batch) -> Result:
        clean, adversarial = self.step.engine(batch.x), self.step.engine(batch["x_adv"])
        result = self.score(batch, adversarial, logits_clean=clean)
        result.terms["kl"] = self.beta * kl_divergence(clean.log_softmax(1), adversarial.log_softmax(1)).mean()
        return result


class MART(PGDAT, key="mart"):
    """Boosted cross-entropy, plus a KL that counts most where the clean image is misclassified (Wang et al., 2020)."""

    def __init__(
        self,
        attack: PGD | Attack,
        beta: float = 5.0,
        *,
        attack_mode: AttackMode = "eval",
        threat: ThreatModel | None = None,
    ) -> None:
        super().__init__(attack, attack_mode=attack_mode, threat=threat)
        self.beta = beta

    def forward(self, batch: Batch) -> Result:
        clean, adversarial = self.step.engine(batch.x), self.step.engine(batch["x_adv"])
        result, label = self.score(batch, adversarial, logits_clean=clean), batch.labels[:, None]
        rival = adversarial.softmax(1).scatter(1, label, 0.0).amax(1)
        doubt = 1.0000001 - clean.softmax(1).gather(1, label)[:, 0]
        divergence = kl_divergence(clean.log_softmax(1), adversarial.log_softmax(1))
        result.terms["boost"] = -(1.0001 - rival).log().mean()
        result.terms["kl"] = self.beta * (doubt * divergence).mean()
        return result
