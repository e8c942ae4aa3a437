"""The model under attack: checked for the faults that inflate robust accuracy, and run in float32."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn

from ams_addon.contract.errors import UserError, first_line
from ams_addon.contract.inputs import as_floats
from ams_addon.contract.logits import (
    Classifier,
    Selector,
    check_not_probabilities,
    predict_in_chunks,
    same_output,
    select_logits,
    with_two_classes,
)
from ams_addon.evaluation.folding import folded_copy
from ams_addon.isolation import eval_mode
from ams_addon.modules import first_float_tensor, set_memory_format, tensors_of, unwrap
from ams_addon.runtime.acceleration import STEPS_THAT_REPAY_A_GRAPH, Acceleration
from ams_addon.runtime.batchnorm import skip_batchnorm_weight_gradients
from ams_addon.runtime.engine import Engine
from ams_addon.runtime.graphs import GraphedModel
from ams_addon.runtime.hardware import full_float32
from ams_addon.storage.digest import state_digest
from ams_addon.teachers.copying import frozen_copy

_SAMPLES_CHECKED = 8
_CIFAR_VALUES = 3 * 32 * 32


class PreparedModel:
    """A model made ready for attacks. Use it as a context manager; the caller's model is left as it was.

    Args:
        model: any module that classifies a batch.
        x: the inputs, of which the first few are used to check it.
        select: where the logits are in a tuple or dict output.
        batch_size: by default it suits the device and the inputs' size.
        device: by default the model's own.
    """

    def __init__(
        self,
        model: nn.Module,
        x: Tensor,
        *,
        select: Selector = None,
        batch_size: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        self._original = unwrap(model)
        self._select = select
        self._stack = ExitStack()
        self.device = torch.device(device or first_float_tensor(self._original).device)
        self._sample = as_floats(x[:_SAMPLES_CHECKED]).to(self.device)
        self._in_full_float32 = False
        at_32_pixels = 125 if self.device.type == "cpu" else 500
        scaled = at_32_pixels * _CIFAR_VALUES // self._sample[0].numel()
        self.batch_size = batch_size or min(max(scaled, 16), 4 * at_32_pixels)

    def __enter__(self) -> "PreparedModel":
        with ExitStack() as stack:
            stack.enter_context(eval_mode(self._original))
            stack.enter_context(torch.inference_mode(mode=False))
            stack.enter_context(torch.autocast(self.device.type, enabled=False))
            try:
                own = frozen_copy(self._original).to(self.device, torch.float32)
            except UserError:  # a model that cannot be copied is attacked as it is
                own = self._original
            self._is_copy = own is not self._original
            self._module = _LogitsOnly(own, self._select)
            self._plain = Engine(self._module)
            self.classes = self._check()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def logits(self, x: Tensor) -> Tensor:
        """The float32 output, [batch, classes], from which every verdict is taken. `x` may be bytes on any device."""
        with full_float32():
            return predict_in_chunks(lambda chunk: self._plain(as_floats(chunk)), x, self.batch_size, self.device)

    @cached_property
    def digest(self) -> str:
        """Of its weights. Plain attributes may change what a model computes without changing this."""
        return state_digest(tensors_of(self._module))

    @property
    def exact(self) -> Classifier:
        """The same float32 function, arranged for quick input gradients. A GPU may round it to TF32."""
        return self._plain if self._in_full_float32 else self._quick

    @property
    def approximate(self) -> Classifier:
        """Half precision, where the hardware gains from it. It may search; it never judges."""
        return self._plain if self._in_full_float32 else self._half

    @contextmanager
    def as_in_verdicts(self) -> Iterator[None]:
        """A block in which `exact` and `approximate` compute just as `logits` does."""
        self._in_full_float32 = True
        try:
            with full_float32():
                yield
        finally:
            self._in_full_float32 = False

    @cached_property
    def _quick(self) -> Classifier:
        if not self._is_copy:
            return self._plain
        copy = frozen_copy(self._folded)
        skip_batchnorm_weight_gradients(copy)
        if self._acceleration.channels_last:
            set_memory_format(copy, torch.channels_last)
        return self._replayed(Engine(copy, channels_last=self._acceleration.channels_last))

    @cached_property
    def _half(self) -> Classifier:
        if not self._is_copy or self._acceleration.half is None:
            return self._quick
        return self._replayed(self._stack.enter_context(self._acceleration.engine(self._folded).for_attack()))

    def _replayed(self, model: Classifier) -> Classifier:
        return GraphedModel(model, self.device, self.batch_size) if self._acceleration.graph else model

    @cached_property
    def _folded(self) -> nn.Module:
        return folded_copy(self._module, self._sample)

    @cached_property
    def _acceleration(self) -> Acceleration:
        return Acceleration.for_hardware(self.device, STEPS_THAT_REPAY_A_GRAPH).checked(self._module, self._sample)

    def _check(self) -> int:
        try:
            first = self.logits(self._sample)
            second = self.logits(self._sample)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            shape = tuple(self._sample.shape)
            raise UserError(f"The model cannot take images shaped {shape}. {first_line(error)}") from error
        if first.ndim != 2 or len(first) != len(self._sample):
            raise UserError(f"Expected logits [{len(self._sample)}, classes], and got {tuple(first.shape)}.")
        if first.isnan().any():
            raise UserError("The model returns NaN.")
        check_not_probabilities(first, cure="They blunt the attacks: remove its softmax, or use select=torch.log.")
        if not same_output(first, second):
            raise UserError("The model is random even in eval mode, so these attacks would overrate it.")
        return first.shape[1]


class _LogitsOnly(nn.Module):
    """Any classifier as one that leaves its input alone and returns [batch, classes]."""

    def __init__(self, model: nn.Module, select: Selector) -> None:
        super().__init__()
        self.model = model
        self.select = select
        self.training = False

    def forward(self, x: Tensor) -> Tensor:
        output = self.model(x.clone())
        logits = self.select(output) if callable(self.select) else select_logits(output, self.select)
        if len(x) == 1:  # the model may have squeezed the batch away
            logits = logits.reshape(1, -1)
        elif logits.ndim > 2 and logits.shape[2:].numel() == 1:  # a convolutional head's 1×1 map
            logits = logits.flatten(1)
        return with_two_classes(logits)
