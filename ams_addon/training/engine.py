"""Runs a model with the chosen precision, layout and compilation. Logits always come back as float32."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ams_addon.isolation import eval_mode, preserved_buffers, set_mode
from ams_addon.outputs import select_logits
from ams_addon.snapshot import frozen_copy, halve, lay_out, tensors_of
from ams_addon.training.cpu import Bf16Detours, images_per_chunk
from ams_addon.training.frozen_norm import lighten_batchnorm

AttackMode = Literal["eval", "batch", "train"]


def _call(module: nn.Module, *inputs: Any) -> Any:
    return module(*inputs)


@cache
def _compiled_call() -> Callable[..., Any]:
    """Weights are inputs of this one function, so the twin and each new teacher reuse what is already compiled."""
    # Each architecture takes an entry for training, for attacking and for teaching; the default allows eight in all.
    return torch._dynamo.config.patch(cache_size_limit=64)(torch.compile(_call, dynamic=False))


@torch.no_grad()
def copy_tensors(targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    groups = defaultdict(list)  # a fused copy needs one pair of types
    for target, source in zip(targets, sources, strict=True):
        groups[target.dtype, source.dtype].append((target, source))
    for pairs in groups.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


class Engine:
    """`engine(x)` runs the live model; `engine.frozen()` lends the model that an attack should call."""

    def __init__(self, model: nn.Module, bf16: bool, channels_last: bool, compiled_batch: int | None) -> None:
        self.model, self.bf16, self.channels_last, self.compiled_batch = model, bf16, channels_last, compiled_batch
        self._twin: nn.Module | None = None
        self._chunks: dict[tuple[type, torch.Size], float] = {}
        if channels_last:
            lay_out(model, torch.channels_last)

    def __call__(self, x: Tensor, *more: Any) -> Tensor:
        return self.run(self.model, x, *more)

    def run(self, module: nn.Module, x: Tensor, *more: Any) -> Tensor:
        """Run the model, or a copy or piece of it."""
        if x.is_cpu and (self.bf16 or self.channels_last) and not module.training and len(x) > 2:
            if (key := (type(module), x.shape[1:])) not in self._chunks:
                self._chunks[key] = images_per_chunk(lambda few: self._run_whole(module, few, *more), module, x)
            if len(x) > self._chunks[key]:
                chunks = x.tensor_split(math.ceil(len(x) / self._chunks[key]))
                return torch.cat([self._run_whole(module, chunk, *more) for chunk in chunks])
        return self._run_whole(module, x, *more)

    def _run_whole(self, module: nn.Module, x: Tensor, *more: Any) -> Tensor:
        if self.channels_last and x.ndim == 4:
            x = x.contiguous(memory_format=torch.channels_last)
        call = _compiled_call() if len(x) == self.compiled_batch else _call
        with ExitStack() as stack:
            if self.bf16:  # a cached cast would outlive AWP's change of the weights
                stack.enter_context(torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False))
                if x.is_cpu and call is _call and torch.is_grad_enabled():
                    stack.enter_context(Bf16Detours())
            logits = select_logits(call(module, x, *more))
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    @contextmanager
    def frozen(self, mode: AttackMode = "eval") -> Iterator[Callable[..., Tensor]]:
        """The model at its current weights, with BatchNorm on running statistics ("eval"), on batch statistics
        ("batch"), or on batch statistics that also update the running ones ("train").

        When accelerated this is a twin whose weights are cast once, not on each of the attack's passes, and for which
        the compiler builds no weight gradients.
        """
        if mode == "train":
            yield self
        elif not self.bf16 and self.compiled_batch is None:
            with eval_mode(self.model) if mode == "eval" else preserved_buffers(self.model):
                yield self
        else:
            yield partial(self.run, self._refreshed_twin(mode))

    def _refreshed_twin(self, mode: AttackMode) -> nn.Module:
        if self._twin is None:
            self._twin = frozen_copy(self.model)
            lighten_batchnorm(self._twin)
            if self.bf16:
                halve(self._twin, torch.bfloat16)
        copy_tensors(tensors_of(self._twin), tensors_of(self.model))
        self._twin.train()  # drops caches derived from the old weights
        if mode == "eval":
            set_mode(self._twin, training=False)
        else:
            for copied, module in zip(self._twin.modules(), self.model.modules(), strict=True):
                copied.training = module.training
        return self._twin
