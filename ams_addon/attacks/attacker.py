"""Runs an attack on a live model with our speed-ups, and leaves that model as it was."""

from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor, nn

from ams_addon.contract.logits import Classifier
from ams_addon.isolation import autograd_enabled, usable_in_autograd
from ams_addon.modules import first_float_tensor, tensors_of, unwrap
from ams_addon.runtime.acceleration import STEPS_THAT_REPAY_A_GRAPH, Acceleration
from ams_addon.runtime.graphs import GraphedFunction, Work

# From the model, the inputs and their labels to adversarial inputs. It must not read any tensor's value.
Craft = Callable[[Classifier, Tensor, Tensor], Tensor]


class Attacker:
    """Attacks `model`, in eval mode and at its current weights.

    Args:
        model: the live model.
        acceleration: the speed-ups to use, already checked.
        batch_size: the size of the batches that are compiled.
    """

    def __init__(self, model: nn.Module, acceleration: Acceleration, batch_size: int) -> None:
        self.device = first_float_tensor(model).device
        self.acceleration = acceleration
        self.engine = acceleration.engine(model, batch_size)
        self.graphed = GraphedFunction(self.device, "the attack") if acceleration.graph else None

    @classmethod
    def for_hardware(cls, model: nn.Module, sample: Tensor, steps: int = STEPS_THAT_REPAY_A_GRAPH) -> "Attacker":
        """With the speed-ups that suit about `steps` calls, and that work on the batch `sample`."""
        model = unwrap(model)
        device = first_float_tensor(model).device
        with autograd_enabled(), torch.autocast(device.type, enabled=False):
            acceleration = Acceleration.for_hardware(device, steps).checked(model, usable_in_autograd(sample))
        return cls(model, acceleration, len(sample))

    def __call__(self, craft: Craft, x: Tensor, y: Tensor, signature: Hashable) -> Tensor:
        """`craft`'s examples. `signature` stands for its settings: a change causes a new capture, and None none."""
        with autograd_enabled(), torch.autocast(self.device.type, enabled=False):  # the engine has its own
            inputs = {"x": usable_in_autograd(x.detach()), "y": usable_in_autograd(y)}
            if self.graphed is None or signature is None:
                return self._compute(craft, inputs)
            addresses = tuple(map(Tensor.data_ptr, tensors_of(self.engine.model)))  # its owner may move the weights
            x_adv = self.graphed(Work([partial(self._compute, craft)]), inputs, (signature, addresses))
            return x_adv.clone()  # the next replay overwrites it

    def _compute(self, craft: Craft, inputs: dict[str, Tensor]) -> Tensor:
        with self.engine.for_attack() as model:
            return craft(model, inputs["x"], inputs["y"])
