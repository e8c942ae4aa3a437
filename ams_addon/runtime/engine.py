"""Runs a model with the chosen precision, layout and compilation. Logits always come back as float32."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ams_addon.contract.inputs import call_model
from ams_addon.contract.logits import WRAP_CURE, at_least_float32, mixes_samples, select_logits
from ams_addon.isolation import eval_mode, preserved_buffers, set_mode
from ams_addon.modules import cast_matrix_weights, copy_tensors, set_memory_format, tensors_of
from ams_addon.runtime.batchnorm import skip_batchnorm_weight_gradients
from ams_addon.runtime.cpu import AvoidSlowBf16Kernels, images_per_chunk
from ams_addon.runtime.layout import is_channels_last
from ams_addon.runtime.scaling import with_scaled_gradient
from ams_addon.teachers.copying import frozen_copy

AttackMode = Literal["eval", "batch", "train"]


class Engine:
    """`engine(x)` runs the live model, and `engine.for_attack()` lends the model that an attack should call.

    An engine never changes the model's weights, types or layout.

    Args:
        model: the live model.
        half: compute under autocast to this type. Under fp16, scale the loss of any training pass.
        channels_last: give images that layout.
        compiled_batch: compile the passes on batches of this size.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        half: torch.dtype | None = None,
        channels_last: bool = False,
        compiled_batch: int | None = None,
    ) -> None:
        self.model = model
        self.half = half
        self.channels_last = channels_last
        self.compiled_batch = compiled_batch
        self._attack_copy: nn.Module | None = None
        self._chunk_sizes: dict[tuple[type, torch.Size], float] = {}
        self._mixes_samples: bool | None = None  # in eval mode

    def __call__(self, x: Tensor, *more: Any) -> Tensor:
        """The live model's logits, [batch, classes]."""
        return self.run(self.model, x, *more)

    def run(self, module: nn.Module, x: Tensor, *more: Any) -> Tensor:
        """Run the model, or a copy or piece of it, in the same way."""
        chunk_count = math.ceil(len(x) / self._chunk_size(module, x, more))
        if chunk_count <= 1:
            return self._run_whole(module, x, more)
        return torch.cat([self._run_whole(module, chunk, more) for chunk in x.tensor_split(chunk_count)])

    @contextmanager
    def for_attack(self, mode: AttackMode = "eval") -> Iterator[Callable[..., Tensor]]:
        """The model at its current weights, as a function from inputs to logits.

        When accelerated this is a copy whose weights are cast once, not on each of the attack's passes, and for which
        the compiler builds no weight gradients. Under fp16 its input gradient does not underflow.

        Args:
            mode: BatchNorm uses its running statistics ("eval"), the batch's ("batch"), or the batch's while also
                updating the running ones ("train").
        """
        if mode == "train":
            yield partial(self._run_attacked, self.model)
        elif self._gains_from_a_copy():
            yield partial(self._run_attacked, self._refreshed_copy(mode))
        else:
            with eval_mode(self.model) if mode == "eval" else preserved_buffers(self.model):
                yield self

    def _run_attacked(self, module: nn.Module, x: Tensor, *more: Any) -> Tensor:
        run = partial(self.run, module)
        if self.half is not torch.float16:
            return run(x, *more)
        if not module.training and self._mixes_samples is None:
            self._mixes_samples = mixes_samples(lambda few: run(few, *more), x)
        return with_scaled_gradient(run, x, *more, per_sample=not (module.training or self._mixes_samples))

    def _gains_from_a_copy(self) -> bool:
        needs_layout = self.channels_last and not is_channels_last(self.model)
        return self.half is not None or self.compiled_batch is not None or needs_layout

    def _refreshed_copy(self, mode: AttackMode) -> nn.Module:
        if self._attack_copy is None:
            self._attack_copy = frozen_copy(self.model)
            skip_batchnorm_weight_gradients(self._attack_copy)
            if self.half is not None:
                cast_matrix_weights(self._attack_copy, self.half)
            if self.channels_last:
                set_memory_format(self._attack_copy, torch.channels_last)
        copy = self._attack_copy
        copy_tensors(tensors_of(copy), tensors_of(self.model))
        set_mode(copy, training=mode == "batch")
        if mode == "batch":  # what the user froze stays frozen
            for copied, module in zip(copy.modules(), self.model.modules(), strict=True):
                copied.training = module.training
        return copy

    def _chunk_size(self, module: nn.Module, x: Tensor, more: tuple[Any, ...]) -> float:
        """On a CPU, an eval-mode pass is faster in chunks that fit the cache."""
        accelerated = self.half is not None or self.channels_last
        if not (x.is_cpu and accelerated) or module.training or len(x) <= 2:
            return math.inf
        key = (type(module), x.shape[1:])
        if key not in self._chunk_sizes:
            self._chunk_sizes[key] = images_per_chunk(lambda few: self._run_whole(module, few, more), module, x)
        return self._chunk_sizes[key]

    def _run_whole(self, module: nn.Module, x: Tensor, more: tuple[Any, ...]) -> Tensor:
        if self.channels_last and x.ndim == 4:
            x = x.contiguous(memory_format=torch.channels_last)
        compiled = len(x) == self.compiled_batch
        with ExitStack() as stack:
            if self.half is not None:  # a cached cast would outlive AWP's change of the weights
                stack.enter_context(torch.autocast(x.device.type, self.half, cache_enabled=False))
            if self.half is torch.bfloat16 and x.is_cpu and not compiled and torch.is_grad_enabled():
                stack.enter_context(AvoidSlowBf16Kernels())
            call = _compiled_call() if compiled else call_model
            output = call(module, (x, *more))
        return at_least_float32(select_logits(output, cure=WRAP_CURE))


@cache
def _compiled_call() -> Callable[..., Any]:
    """Weights are inputs of this one function, so each copy and each new teacher reuses what is already compiled."""
    # Each architecture takes an entry for training, for attacking and for teaching; the default allows eight in all.
    return torch._dynamo.config.patch(cache_size_limit=64)(torch.compile(call_model, dynamic=False))
