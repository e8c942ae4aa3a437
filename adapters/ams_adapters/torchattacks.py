"""Makes a torchattacks attack, or any `attack(x, y)`, safe to call inside a training loop."""

import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ams_addon.attacks import ThreatModel
from ams_addon.isolation import forked_randomness, preserved_modes
from ams_addon.snapshot import unwrap

_UNFIT = {
    "returns the images that it does not newly fool unchanged": "APGD APGDT AutoAttack FAB Square MultiAttack",
    "is not bounded by a radius": "CW DeepFool EADL1 EADEN JSMA SparseFool OnePixel Pixle",
    "does not use the model": "VANILA GN",
}
_LINF_ATTACKS = ("PGD", "TPGD", "FGSM", "FFGSM", "RFGSM", "BIM", "MIFGSM", "UPGD", "EOTPGD")


class WrappedAttack:
    """See `wrap_attack`."""

    def __init__(self, attack: Any, model: nn.Module | None, bounds: tuple[float, float] | None) -> None:
        self.attack, self.model = attack, None if model is None else unwrap(model)
        name = type(attack).__name__
        if self.model is not None and hasattr(attack, "set_model"):
            attack.set_model(self.model)  # a DDP wrapper would wait for a backward pass that never comes
        self._threat = bounds and ThreatModel("Linf", attack.eps if name in _LINF_ATTACKS else 0, bounds)
        self._last_state, self._repeats = 0, 0
        for reason, names in _UNFIT.items():
            if name in names.split():
                warnings.warn(f"{name} is unfit for training: it {reason}. Use PGD, PGDL2 or TPGD.", stacklevel=3)

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        attack, normalised = self.attack, getattr(self.attack, "_normalization_applied", None)
        if self._threat:
            self._threat.check_inputs(attack.inverse_normalize(x) if normalised else x)
        if hasattr(attack, "set_device"):
            attack.set_device(x.device)  # it remembers where the model was when it was built
        with ExitStack() as stack:
            stack.enter_context(forked_randomness(*self._fresh_key(x)))
            if normalised:
                stack.callback(attack._set_normalization_applied, True)  # an exception would leave it off
            if self.model is not None:
                stack.enter_context(preserved_modes(self.model))
                stack.enter_context(_preserved_gradients(self.model))
                stack.enter_context(self.model.register_forward_pre_hook(_keep_gradient_contiguous))
            with torch.enable_grad():
                return attack(x.contiguous(), y).detach()

    def _fresh_key(self, x: Tensor) -> tuple[int, ...]:
        """The generator is put back after each call, so a loop that draws nothing else would repeat one start."""
        generator = torch.cuda.get_rng_state(x.device) if x.is_cuda else torch.get_rng_state()
        state = zlib.crc32(generator.numpy().tobytes())
        self._repeats = self._repeats + 1 if state == self._last_state else 0
        self._last_state = state
        return (state, self._repeats) if self._repeats else ()


def wrap_attack(
    attack: Callable[[Tensor, Tensor], Tensor],
    model: nn.Module | None = None,
    *,
    bounds: tuple[float, float] | None = (0.0, 1.0),
) -> WrappedAttack:
    """An `attack(x, y)` that leaves each submodule's mode, the gradients and the random state as it found them.

    Args:
        model: the attacked model, for a callable that has no `model` attribute.
        bounds: inputs outside them are refused, after undoing any `set_normalization_used`. None skips the check.
    """
    if not callable(attack):
        raise TypeError(f"An attack must be callable as attack(x, y), and a {type(attack).__name__} is not.")
    own = getattr(attack, "model", None)
    return WrappedAttack(attack, own if isinstance(own, nn.Module) else model, bounds)


@contextmanager
def _preserved_gradients(model: nn.Module) -> Iterator[None]:
    saved = [(parameter, parameter.grad) for parameter in model.parameters()]
    model.zero_grad(set_to_none=True)
    try:
        yield
    finally:
        for parameter, gradient in saved:
            parameter.grad = gradient


def _keep_gradient_contiguous(model: nn.Module, inputs: tuple[Any, ...]) -> None:
    """PGDL2 calls `.view` on the gradient, which fails for a channels-last model."""
    if inputs and isinstance(inputs[0], Tensor) and inputs[0].requires_grad:
        inputs[0].register_hook(Tensor.contiguous)
