"""Adversarial training with PGD, on which the other supervised objectives build."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from ams_addon.attacks import PGD, ThreatModel
from ams_addon.attacks.losses import cross_entropy
from ams_addon.attacks.pgd import check_gradient, input_gradient
from ams_addon.contract.errors import UserError
from ams_addon.contract.logits import Classifier
from ams_addon.contract.options import checked
from ams_addon.isolation import autograd_enabled, eval_mode
from ams_addon.runtime.engine import AttackMode, Engine
from ams_addon.training import Batch, Objective, Result

AttackFunction = Callable[[Tensor, Tensor], Tensor]

_SAMPLES_PROBED = 4
_STEPS_AFTER_COLLAPSES = (3, 10)
_REACH_AFTER_A_COLLAPSE = 1.5  # radii that three steps cover together; more keep the customary length


class PGDAT(Objective, key="pgd"):
    """Cross-entropy on adversarial examples (Madry et al., 2018).

    Args:
        attack: our PGD, or any `attack(x, y)` from another library, which then runs outside the CUDA graph.
        attack_mode: during our PGD, BatchNorm uses its running statistics ("eval"), the batch's ("batch"), or the
            batch's while also updating the running ones ("train").
        threat: the threat model under which to validate, for an attack that does not state its own.
    """

    @checked
    def __init__(
        self, attack: PGD | AttackFunction, *, attack_mode: AttackMode = "eval", threat: ThreatModel | None = None
    ) -> None:
        if not callable(attack) or isinstance(attack, type):
            raise UserError(f"Expected an attack, such as PGD() or a function attack(x, y), not {attack!r}.")
        self.attack = attack
        self.attack_mode = attack_mode
        self.threat = threat or getattr(attack, "threat", None)
        self._collapses = 0

    def current_attack(self) -> PGD:
        """Our PGD as it runs now: at this epoch's radius, and with more steps after a collapse."""
        assert isinstance(self.attack, PGD)
        attack = self.attack.scaled(self.radius_factor)
        if not self._collapses:
            return attack
        steps = _STEPS_AFTER_COLLAPSES[self._collapses - 1]
        step_size = max(_REACH_AFTER_A_COLLAPSE * attack.threat.eps / steps, attack.threat.default_step)
        return replace(attack, steps=steps, step_size=step_size, start="uniform")

    def short_attack(self) -> PGD | None:
        """One or two steps that are not meant to be weak, and the three that follow a collapse."""
        if not isinstance(self.attack, PGD) or self.attack.allow_short or not self.attack.threat.eps:
            return None
        is_short = 0 < self.attack.steps < _STEPS_AFTER_COLLAPSES[0]
        return self.current_attack() if is_short and self._collapses < len(_STEPS_AFTER_COLLAPSES) else None

    def strengthen(self) -> None:
        """Three steps after the first collapse, and ten after the second."""
        self._collapses += 1

    def signature(self) -> Hashable:
        """What changes the attack."""
        return self.radius_factor, self._collapses

    def report(self) -> dict[str, Any]:
        """Once the run has collapsed: how often, and the steps that the attack has since."""
        return {"collapses": self._collapses, "attack_steps": self.current_attack().steps} if self._collapses else {}

    def state_dict(self) -> dict[str, Any]:
        """The number of collapses."""
        return {"collapses": self._collapses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore that."""
        self._collapses = state.get("collapses", 0)

    def options(self) -> dict[str, Any]:
        """With the plain settings of another library's attack, such as its radius and steps."""
        if isinstance(self.attack, PGD):
            return super().options()
        attack = getattr(self.attack, "attack", self.attack)  # inside wrap_attack
        known = {name: getattr(attack, name) for name in ("eps", "alpha", "steps") if hasattr(attack, name)}
        return super().options() | {"attack": attack} | known

    def check_model(self, batch: Batch) -> None:
        """Refuse input gradients that are missing or NaN, with which training would be on clean images."""
        if not isinstance(self.attack, PGD) or self.attack.steps:
            self._check_input_gradient(batch.x[:_SAMPLES_PROBED], batch.labels[:_SAMPLES_PROBED])

    def prepare(self, batch: Batch) -> None:
        """Run another library's attack."""
        if not isinstance(self.attack, PGD):
            batch.extras["x_adv"] = self.attack(batch.x, batch.labels).detach()

    def craft(self, batch: Batch) -> dict[str, Tensor]:
        """Run our PGD, for "x_adv"."""
        if "x_adv" in batch.extras or not isinstance(self.attack, PGD):
            return {}
        with self.step.engine.for_attack(self.attack_mode) as model:
            return {"x_adv": self.current_attack().maximise(self.attack_loss_at(model, batch), batch.x, check=False)}

    def attack_loss_at(self, model: Classifier, batch: Batch) -> Callable[[Tensor], Tensor]:
        """From a point to the `attack_target` there, with the parts' additions."""
        base_loss = self.attack_target(model, batch)

        def loss_at(x_adv: Tensor) -> Tensor:
            logits = model(x_adv)
            base = base_loss(logits)
            return sum(self.step.attack_terms(logits, batch), base)

        return loss_at

    def attack_target(self, model: Classifier, batch: Batch) -> Callable[[Tensor], Tensor]:
        """The loss, [batch], that the attack maximises, as a function of the adversarial logits."""
        return lambda logits: cross_entropy(logits, batch.labels)

    def forward(self, batch: Batch) -> Result:
        """One training pass, on the adversarial batch."""
        return self.supervised_result(batch, logits_adv=self.step.engine(batch["x_adv"]))

    def supervised_result(self, batch: Batch, **outputs: Tensor) -> Result:
        """A result with the "ce" term and the accuracy on the adversarial batch."""
        accuracy = (outputs["logits_adv"].argmax(1) == batch.labels).float().mean()
        terms = {"ce": F.cross_entropy(outputs[self.supervised], batch.labels)}
        return Result(batch, outputs, terms, {"train_robust": accuracy})

    def _check_input_gradient(self, x: Tensor, labels: Tensor) -> None:
        plain = Engine(self.step.model)
        near = x if self.threat is None else self.threat.random_point(x)  # black pixels may be singular points
        with eval_mode(self.step.model), autograd_enabled():
            check_gradient(input_gradient(lambda point: cross_entropy(plain(point), labels), near))
