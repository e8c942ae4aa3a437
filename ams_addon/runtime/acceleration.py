"""Which speed-ups suit this hardware and this model."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor, nn

from ams_addon.contract.errors import UserError, first_line
from ams_addon.contract.logits import with_two_classes
from ams_addon.contract.options import check_fields
from ams_addon.isolation import autograd_enabled, forked_randomness
from ams_addon.modules import set_memory_format
from ams_addon.runtime.engine import Engine
from ams_addon.teachers.copying import frozen_copy
from ams_addon.teachers.verifying import verify_independent

logger = logging.getLogger("ams")

# Shorter runs would spend more on setting these up than they gain. On a CPU, compiling gains nothing.
STEPS_THAT_REPAY_COMPILING = 5000
STEPS_THAT_REPAY_A_GRAPH = 50
_SAMPLES_COMPARED = 4


def has_fast_bf16(device: torch.device) -> bool:
    """Whether `device` has bf16 instructions, without which that type is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@dataclass(frozen=True)
class Acceleration:
    """The speed-ups in use. `Acceleration()` is the plain float32 path.

    Args:
        bf16: compute under bf16 autocast. Perturbations, losses and verdicts stay in float32.
        channels_last: use that layout for images and convolution weights.
        compile: run the model through `torch.compile`.
        graph: replay the step as a CUDA graph.
    """

    bf16: bool = False
    channels_last: bool = False
    compile: bool = False
    graph: bool = False

    def __post_init__(self) -> None:
        check_fields(self)

    @classmethod
    def for_hardware(cls, device: torch.device, steps: int = 0) -> "Acceleration":
        """Decided from the device and the run's length, never from a timing, so that a seed fixes the result."""
        on_gpu = device.type == "cuda"
        return cls(
            bf16=has_fast_bf16(device),
            channels_last=device.type == "cpu" or has_fast_bf16(device),
            compile=on_gpu and steps >= STEPS_THAT_REPAY_COMPILING,
            graph=on_gpu and steps >= STEPS_THAT_REPAY_A_GRAPH,
        )

    def engine(self, model: nn.Module, batch_size: int = 0) -> Engine:
        """An engine that runs `model` with these speed-ups. Only batches of `batch_size` are compiled."""
        compiled_batch = batch_size if self.compile else None
        return Engine(model, bf16=self.bf16, channels_last=self.channels_last, compiled_batch=compiled_batch)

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
        """Those of these speed-ups that work on a copy of `model` and the batch `x`. Each other one logs why not."""
        wanted = [name for name in ("channels_last", "bf16", "compile") if getattr(self, name)]
        if not wanted:
            return self
        kept = Acceleration(graph=self.graph)
        try:
            reference = _plain_losses(model, x[:_SAMPLES_COMPARED])
        except UserError as error:
            logger.warning("Running without acceleration: %s", error)
            return kept
        sample = x if self.compile else x[:_SAMPLES_COMPARED]  # what is compiled for the copy then serves the model
        if self._fault(model, sample, reference) is None:
            return self
        for name in wanted:
            candidate = replace(kept, **{name: True})
            fault = candidate._fault(model, sample, reference)
            if fault is None:
                kept = candidate
            else:
                logger.warning("Running without %s: %s", name, fault)
        return kept

    def __str__(self) -> str:
        return ", ".join(field.name for field in fields(self) if getattr(self, field.name)) or "plain float32"

    def _fault(self, model: nn.Module, x: Tensor, reference: Tensor) -> str | None:
        try:
            losses = self._trial(model, x)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return first_line(error)
        if not torch.allclose(losses, reference, rtol=0.1, atol=0.1):
            return f"it moves the loss from {reference.mean():.3g} to {losses.mean():.3g}."
        return None

    def _trial(self, model: nn.Module, x: Tensor) -> Tensor:
        """Run an attack's pass and a training pass. Losses are compared, not pixels: PGD is chaotic."""
        copy = frozen_copy(model).train()
        for copied, parameter in zip(copy.parameters(), model.parameters(), strict=True):
            copied.requires_grad_(parameter.requires_grad)
        if self.channels_last:
            set_memory_format(copy, torch.channels_last)
        engine = self.engine(copy, len(x))
        with forked_randomness(0), autograd_enabled():
            point = x.detach().clone().requires_grad_()
            with engine.for_attack() as attacked:
                losses = _losses(attacked(point))
                torch.autograd.grad(losses.sum(), point)
            if any(parameter.requires_grad for parameter in copy.parameters()):
                engine(x).sum().backward()
        return losses.detach()[:_SAMPLES_COMPARED]


@torch.no_grad()
def _plain_losses(model: nn.Module, x: Tensor) -> Tensor:
    return _losses(verify_independent(Engine(frozen_copy(model)), model, x))


def _losses(logits: Tensor) -> Tensor:
    """Cross-entropy as if every label were 0, since any labels serve a comparison."""
    return -with_two_classes(logits).log_softmax(1)[:, 0]
