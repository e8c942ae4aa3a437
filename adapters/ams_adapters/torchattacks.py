"""Makes a torchattacks attack, or any `attack(x, y)`, safe to call inside a training loop."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ams_addon.attacks import ThreatModel
from ams_addon.attacks.attacker import Attacker
from ams_addon.attacks.threat import UNIT_BOUNDS, Bounds
from ams_addon.contract.errors import UserError
from ams_addon.contract.logits import Classifier
from ams_addon.isolation import autograd_enabled, forked_randomness, preserved_modes, usable_in_autograd
from ams_addon.modules import unwrap
from ams_addon.storage.digest import digest
from ams_addon.watching.values import may_look

__all__ = ["wrap_attack"]

logger = logging.getLogger("ams")

_UNFIT = {
    "returns the images that it does not newly fool unchanged": "APGD APGDT AutoAttack FAB Square MultiAttack",
    "is not bounded by a radius": "CW DeepFool EADL1 EADEN JSMA SparseFool OnePixel Pixle",
    "does not use the model": "VANILA GN",
}
_NORMS = {
    "Linf": "PGD TPGD FGSM FFGSM RFGSM BIM MIFGSM UPGD EOTPGD PGDRS DIFGSM TIFGSM "
    "NIFGSM SINIFGSM VMIFGSM VNIFGSM Jitter",
    "L2": "PGDL2 PGDRSL2",
}
_REPLAYABLE = ("PGD", "PGDL2", "TPGD", "FGSM", "FFGSM", "RFGSM", "BIM")  # the others may decide things on the host


def wrap_attack(
    attack: Callable[[Tensor, Tensor], Tensor],
    model: nn.Module | None = None,
    *,
    bounds: Bounds | None = UNIT_BOUNDS,
    fast: bool = False,
) -> "WrappedAttack":
    """An `attack(x, y)` that leaves each submodule's mode, the gradients and the random state as it found them.

    Args:
        attack: from torchattacks, or any function from inputs and labels to adversarial inputs.
        model: the attacked model, for a callable that has no `model` attribute.
        bounds: inputs outside them are refused, after undoing any `set_normalization_used`. None skips the check.
        fast: let torchattacks' code call an accelerated copy of the model, which follows its weights.

    Example:
        attack = wrap_attack(torchattacks.PGD(model))
        x_adv = attack(x, y)
    """
    if not callable(attack):
        raise UserError(f"An attack must be callable as attack(x, y), and a {type(attack).__name__} is not.")
    for reason, names in _UNFIT.items():
        if type(attack).__name__ in names.split():
            advice = "Use PGD, PGDL2 or TPGD."
            warnings.warn(f"{type(attack).__name__} is unfit for training: it {reason}. {advice}", stacklevel=2)
    own_model = getattr(attack, "model", None)
    if fast and not (isinstance(own_model, nn.Module) and hasattr(attack, "get_logits")):
        raise UserError("fast=True needs an attack of torchattacks. For ours, use PGD(threat).on(model).")
    return WrappedAttack(attack, own_model if isinstance(own_model, nn.Module) else model, bounds, fast=fast)


class WrappedAttack:
    """What `wrap_attack` returns. The original is its `attack`."""

    def __init__(self, attack: Any, model: nn.Module | None, bounds: Bounds | None, *, fast: bool = False) -> None:
        self.attack = attack
        self.model = None if model is None else unwrap(model)
        if self.model is not None and hasattr(attack, "set_model"):
            attack.set_model(self.model)  # a DDP wrapper would wait for a backward pass that never comes
        self._bounds = bounds
        self._fast = fast
        self._attacker: Attacker | None = None
        self._last_state = ""
        self._repeats = 0
        self._calls = 0
        self._pixel_threat()  # refuses a radius in the wrong unit now

    @property
    def threat(self) -> ThreatModel | None:
        """The attack's own norm and radius, if it states them in the units of the model's input."""
        return None if self._normalises else self._pixel_threat()

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        """The adversarial batch, shaped like `x`, without a graph."""
        attack = self.attack
        self._calls += 1
        if self._bounds is not None and may_look(x, self._calls):
            threat = self._pixel_threat() or ThreatModel(eps=0, bounds=self._bounds)
            threat.check_inputs(attack.inverse_normalize(x) if self._normalises else x)
        if hasattr(attack, "set_device"):
            attack.set_device(x.device)  # it remembers where the model was when it was built
        with ExitStack() as stack:
            stack.enter_context(autograd_enabled())
            stack.enter_context(forked_randomness(*self._fresh_key(x)))
            if self._normalises:  # an exception would leave that off
                stack.callback(attack._set_normalization_applied, flag=True)
            if self._fast and self._is_covered():
                return self._accelerated(x, y)
            if self.model is not None:
                stack.enter_context(preserved_modes(self.model))
                stack.enter_context(_preserved_gradients(self.model))
                stack.enter_context(self.model.register_forward_pre_hook(_keep_gradient_contiguous))
            return attack(usable_in_autograd(x).contiguous(), usable_in_autograd(y)).detach()

    def _is_covered(self) -> bool:
        if self.attack._model_training:
            logger.warning("fast=True does not cover an attack in training mode, so the model itself is attacked.")
            self._fast = False
        return self._fast

    def _accelerated(self, x: Tensor, y: Tensor) -> Tensor:
        attack = self.attack
        assert self.model is not None
        if self._attacker is None or self._attacker.device != x.device:
            self._attacker = Attacker.for_hardware(self.model, x)
        is_replayable = type(attack).__name__ in _REPLAYABLE and not attack.targeted and not self._normalises
        settings = tuple(value for value in vars(attack).values() if isinstance(value, int | float))
        return self._attacker(self._craft, x.contiguous(), y, settings if is_replayable else None)

    def _craft(self, model: Classifier, x: Tensor, y: Tensor) -> Tensor:
        self.attack.model = _StandIn(model)
        try:
            return self.attack(x, y).detach()
        finally:
            self.attack.model = self.model

    @property
    def _normalises(self) -> bool:
        return bool(getattr(self.attack, "_normalization_applied", False))

    def _pixel_threat(self) -> ThreatModel | None:
        name = type(self.attack).__name__
        norm = next((norm for norm, names in _NORMS.items() if name in names.split()), None)
        norm = norm or getattr(self.attack, "norm", None)
        if norm not in _NORMS or not hasattr(self.attack, "eps"):
            return None
        return ThreatModel(str(norm), self.attack.eps, self._bounds)

    def _fresh_key(self, x: Tensor) -> tuple[int, ...]:
        """The generator is put back after each call, so a loop that draws nothing else would repeat one start."""
        state = digest(torch.get_rng_state() if x.is_cpu else torch.get_device_module(x.device).get_rng_state(x.device))
        self._repeats = self._repeats + 1 if state == self._last_state else 0
        self._last_state = state
        return (int(state, 16), self._repeats) if self._repeats else ()


class _StandIn(nn.Module):
    """A function where torchattacks expects a module."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self._call = model
        self.register_forward_pre_hook(_keep_gradient_contiguous)

    def forward(self, x: Tensor) -> Tensor:
        return self._call(x)


@contextmanager
def _preserved_gradients(model: nn.Module) -> Iterator[None]:
    saved = {parameter: parameter.grad for parameter in model.parameters()}
    model.zero_grad(set_to_none=True)
    try:
        yield
    finally:
        for parameter, gradient in saved.items():
            parameter.grad = gradient


def _keep_gradient_contiguous(model: nn.Module, inputs: tuple[Any, ...]) -> None:
    """PGDL2 calls `.view` on the gradient, which fails for a channels-last model."""
    if inputs and isinstance(inputs[0], Tensor) and inputs[0].requires_grad:
        inputs[0].register_hook(Tensor.contiguous)
