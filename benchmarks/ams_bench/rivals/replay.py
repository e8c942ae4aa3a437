"""Experience replay (Chaudhry et al., 2019) and dark experience replay (Buzzega et al., 2020)."""

from dataclasses import dataclass
from typing import Any

from torch.nn import functional as F

from ams_addon.contract.options import Count, NonNegative
from ams_addon.training import Batch, Order, Part, Result, Traits
from ams_bench.rivals.reservoir import Reservoir, default_capacity, examples_of


@dataclass(eq=False)
class ExperienceReplay(Part, key="er"):
    """Trains on a batch of earlier adversarial examples beside each new one, all weighted alike."""

    capacity: Count | None = None

    order = Order.RESCALE_TERMS
    traits = Traits(passes=3)

    def setup(self) -> None:
        """Make the buffer."""
        self.buffer = Reservoir(self.capacity or default_capacity(self.step), self.step.seed)

    def prepare(self, batch: Batch) -> None:
        """Draw the examples to replay."""
        if len(self.buffer) > 1:
            replayed = self.buffer.sample(self.step.batch_size)
            batch.extras.update({f"{self.key}_{name}": tensor for name, tensor in replayed.items()})

    def edit_loss(self, result: Result) -> None:
        """Give them their share of the loss."""
        x = result.batch.extras.get(f"{self.key}_x")
        if x is not None:
            share = len(x) / (len(x) + len(result.batch.x))
            result.scale(list(result.terms), 1 - share)
            result.terms[self.key] = share * F.cross_entropy(self.step.engine(x.float()), result.batch[f"{self.key}_y"])

    def commit(self, result: Result) -> None:
        """Offer this step's examples to the buffer."""
        self.buffer.offer(examples_of(result))

    def state_dict(self) -> dict[str, Any]:
        """The buffer."""
        return self.buffer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the buffer."""
        self.buffer.load_state_dict(state, self.step.device)


@dataclass(eq=False)
class DarkExperienceReplay(ExperienceReplay, key="der"):
    """Keeps the logits of replayed examples near those that they had when they were stored."""

    weight: NonNegative = 0.3

    order = Order.REGULARISE

    def edit_loss(self, result: Result) -> None:
        """Add the squared distance."""
        x = result.batch.extras.get("der_x")
        if x is not None:
            result.terms["der"] = self.weight * F.mse_loss(self.step.engine(x.float()), result.batch["der_z"])
