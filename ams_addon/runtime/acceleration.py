"""Which speed-ups suit this hardware and this model."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ams_addon.contract.errors import UserError, first_line
from ams_addon.contract.logits import with_two_classes
from ams_addon.contract.options import check_fields
from ams_addon.isolation import autograd_enabled, forked_randomness
from ams_addon.modules import set_memory_format
from ams_addon.runtime.engine import Engine
from ams_addon.runtime.hardware import half_precision
from ams_addon.teachers.copying import frozen_copy
from ams_addon.teachers.verifying import verify_independent

logger = logging.getLogger("ams")

# Shorter runs would spend more on setting these up than they gain. On a CPU, compiling gains nothing.
STEPS_THAT_REPAY_COMPILING = 5000
STEPS_THAT_REPAY_A_GRAPH = 50
_SAMPLES_COMPARED = 4
_IN_ORDER_OF_MENTION = ("bf16", "fp16", "channels_last", "compile", "graph")


@dataclass(frozen=True)
class Acceleration:
    """The speed-ups in use. `Acceleration()` is the plain float32 path.

    Args:
        bf16: compute under bf16 autocast. Perturbations, losses and verdicts stay in float32.
        channels_last: use that layout for images and convolution weights.
        compile: run the model through `torch.compile`.
        graph: replay the step as a CUDA graph, once a replay has been seen to equal the eager step.
        fp16: in place of bf16, for GPUs before Ampere. The loss and the attack's gradient are scaled.
    """

    bf16: bool = False
    channels_last: bool = False
    compile: bool = False
    graph: bool = False
    fp16: bool = False

    def __post_init__(self) -> None:
        check_fields(self)
        if self.bf16 and self.fp16:
            raise UserError("Choose bf16 or fp16, not both.")

    @property
    def half(self) -> torch.dtype | None:
        """The 16-bit type in use."""
        return torch.bfloat16 if self.bf16 else torch.float16 if self.fp16 else None

    @classmethod
    def for_hardware(cls, device: torch.device, steps: int = 0) -> "Acceleration":
        """Decided from the device and the run's length, never from a timing, so that a seed fixes the result."""
        on_gpu = device.type == "cuda"
        half = half_precision(device)
        return cls(
            bf16=half is torch.bfloat16,
            fp16=half is torch.float16,
            channels_last=device.type == "cpu" or half is not None,
            compile=on_gpu and steps >= STEPS_THAT_REPAY_COMPILING,
            graph=on_gpu and steps >= STEPS_THAT_REPAY_A_GRAPH,
        )

    def continuing(self, earlier: "Acceleration", device: torch.device) -> "Acceleration":
        """For a resumed run: the `earlier` choices, if `device` has their precision. A graph changes no result."""
        fastest = half_precision(device)
        has_it = earlier.half in (None, fastest) or (earlier.fp16 and fastest is not None and device.type == "cuda")
        return replace(earlier, graph=self.graph) if has_it else self

    def engine(self, model: nn.Module, batch_size: int = 0) -> Engine:
        """An engine that runs `model` with these speed-ups. Only batches of `batch_size` are compiled."""
        compiled_batch = batch_size if self.compile else None
        return Engine(model, half=self.half, channels_last=self.channels_last, compiled_batch=compiled_batch)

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
        if self.graph and not x.is_cuda:
            logger.warning("Running without a CUDA graph: the model is on %s.", x.device)
            return replace(self, graph=False).checked(model, x)
        wanted = [name for name in ("channels_last", "bf16", "fp16", "compile") if getattr(self, name)]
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
        return ", ".join(name for name in _IN_ORDER_OF_MENTION if getattr(self, name)) or "plain float32"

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
                (gradient,) = torch.autograd.grad(losses.sum(), point)
            if self.fp16 and not gradient.isfinite().all():
                raise FloatingPointError("the input gradient overflows.")
            if any(parameter.requires_grad for parameter in copy.parameters()):
                engine(x).sum().backward()
        return losses.detach()[:_SAMPLES_COMPARED]


@torch.no_grad()
def _plain_losses(model: nn.Module, x: Tensor) -> Tensor:
    return _losses(verify_independent(Engine(frozen_copy(model)), model, x))


def _losses(logits: Tensor) -> Tensor:
    """Cross-entropy as if every label were 0, since any labels serve a comparison."""
    return -with_two_classes(logits).log_softmax(1)[:, 0]
