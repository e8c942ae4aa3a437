"""Which speed-ups suit this hardware and this model."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor, nn

from ams_addon.isolation import forked_randomness
from ams_addon.snapshot import frozen_copy, prove_frozen
from ams_addon.training.engine import Engine

logger = logging.getLogger("ams")

# Shorter runs would spend more on setting these up than they gain. On a CPU, compiling gains nothing.
STEPS_THAT_REPAY_COMPILING = 5000
STEPS_THAT_REPAY_A_GRAPH = 50


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def _losses(logits: Tensor) -> Tensor:
    return -logits.log_softmax(1)[:, 0]


@dataclass(frozen=True)
class Acceleration:
    """The speed-ups in use. `Acceleration()` is the plain float32 path."""

    bf16: bool = False
    channels_last: bool = False
    compile: bool = False
    graph: bool = False

    @classmethod
    def for_hardware(cls, device: torch.device, steps: int = 0) -> "Acceleration":
        """Decided from the device and the run's length, never from a timing, so that a seed fixes the result."""
        return cls(
            bf16=has_fast_bf16(device),
            channels_last=device.type == "cpu" or has_fast_bf16(device),
            compile=device.type == "cuda" and steps >= STEPS_THAT_REPAY_COMPILING,
            graph=device.type == "cuda" and steps >= STEPS_THAT_REPAY_A_GRAPH,
        )

    def engine(self, model: nn.Module, batch_size: int = 0) -> Engine:
        return Engine(model, self.bf16, self.channels_last, compiled_batch=batch_size if self.compile else None)

    @contextmanager
    def tuned_kernels(self) -> Iterator[None]:
        """Let cuDNN time its algorithms, unless the run is plain or must be deterministic."""
        cudnn = torch.backends.cudnn
        previous = cudnn.benchmark
        cudnn.benchmark = previous or (self != Acceleration() and not cudnn.deterministic)
        try:
            yield
        finally:
            cudnn.benchmark = previous

    def checked(self, model: nn.Module, x: Tensor) -> "Acceleration":
        """Try each speed-up on a copy of `model`; drop, with a line that says why, those that fail."""
        wanted = [name for name in ("channels_last", "bf16", "compile") if getattr(self, name)]
        if not wanted:
            return self
        sample = x if self.compile else x[:4]  # what is compiled for the copy then serves the model
        try:
            copy, plain = frozen_copy(model), Acceleration().engine(model)
            with torch.no_grad():
                reference = _losses(prove_frozen(lambda inputs: plain.run(copy, inputs), model, x[:4]))
        except ValueError as error:
            logger.warning("Running without acceleration: %s", error)
            return Acceleration(graph=self.graph)
        if self._fault(model, sample, reference) is None:
            return self
        kept = Acceleration(graph=self.graph)
        for name in wanted:
            candidate = replace(kept, **{name: True})
            if fault := candidate._fault(model, sample, reference):
                logger.warning("Running without %s: %s", name, fault)
            else:
                kept = candidate
        return kept

    def __str__(self) -> str:
        return ", ".join(field.name for field in fields(self) if getattr(self, field.name)) or "plain float32"

    def _fault(self, model: nn.Module, x: Tensor, reference: Tensor) -> str | None:
        try:
            losses = self._trial(model, x)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        if not torch.allclose(losses, reference, rtol=0.1, atol=0.1):
            return f"it moves the loss from {reference.mean():.3g} to {losses.mean():.3g}."
        return None

    def _trial(self, model: nn.Module, x: Tensor) -> Tensor:
        """Run an attack's pass and a training pass. Losses are compared, not pixels: PGD is chaotic."""
        copy = frozen_copy(model).train()
        for copied, parameter in zip(copy.parameters(), model.parameters(), strict=True):
            copied.requires_grad_(parameter.requires_grad)
        engine, point = self.engine(copy, len(x)), x.detach().clone().requires_grad_()
        with forked_randomness(0), torch.enable_grad():
            with engine.frozen() as frozen:
                losses = _losses(frozen(point))
                torch.autograd.grad(losses.sum(), point)
            if any(parameter.requires_grad for parameter in copy.parameters()):
                engine(x).sum().backward()
        return losses.detach()[:4]
