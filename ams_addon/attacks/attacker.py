"""Runs an attack on someone else's model with our speed-ups, and leaves that model as it was."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from ams_addon.contract.logits import Classifier
from ams_addon.isolation import autograd_enabled, usable_in_autograd
from ams_addon.modules import first_float_tensor, unwrap
from ams_addon.runtime.acceleration import STEPS_THAT_REPAY_A_GRAPH, Acceleration
from ams_addon.runtime.graph import CudaRecorder, GraphedFunction

# From the model, the inputs and their labels to adversarial inputs. It must not read any tensor's value.
Craft = Callable[[Classifier, Tensor, Tensor], Tensor]


@dataclass
class _Inputs:
    """What a graph needs of a batch."""

    x: Tensor
    y: Tensor
    extras: dict[str, Tensor] = field(default_factory=dict)

    def tensors(self) -> list[Tensor]:
        return [self.x, self.y]

    def map(self, change: Callable[[Tensor], Tensor]) -> "_Inputs":
        return _Inputs(change(self.x), change(self.y))


class Attacker:
    """Attacks `model`, in eval mode and at its current weights.

    Args:
        model: the live model.
        sample: a batch as the model takes it. The speed-ups are checked on it, and batches of its size are replayed.
        steps: how many calls are expected, which decides whether compiling pays.
    """

    def __init__(self, model: nn.Module, sample: Tensor, steps: int = STEPS_THAT_REPAY_A_GRAPH) -> None:
        model = unwrap(model)
        self.device = first_float_tensor(model).device
        with autograd_enabled(), torch.autocast(self.device.type, enabled=False):
            self.acceleration = Acceleration.for_hardware(self.device, steps).checked(model, usable_in_autograd(sample))
        self.engine = self.acceleration.engine(model, len(sample))
        self._batch_size = len(sample)
        self._graphed = GraphedFunction(self._compute, CudaRecorder()) if self.acceleration.graph else None

    def __call__(self, craft: Craft, x: Tensor, y: Tensor, signature: Hashable) -> Tensor:
        """`craft`'s examples. `signature` stands for its settings: a change causes a new capture, and None none."""
        self._craft = craft
        with autograd_enabled(), torch.autocast(self.device.type, enabled=False):  # the engine has its own
            inputs = _Inputs(usable_in_autograd(x.detach()), usable_in_autograd(y))
            if self._graphed is None or signature is None or len(x) != self._batch_size:
                return self._compute(inputs)
            return self._graphed(inputs, signature).clone()  # the next replay overwrites it

    def _compute(self, inputs: _Inputs) -> Tensor:
        with self.engine.for_attack() as model:
            return self._craft(model, inputs.x, inputs.y)
