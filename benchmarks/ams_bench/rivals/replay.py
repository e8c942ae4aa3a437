"""Experience replay (Chaudhry et al., 2019) and dark experience replay (Buzzega et al., 2020)."""

from dataclasses import dataclass
from typing import Any

from torch.nn import functional as F

from ams_addon.training import Batch, Part, Result
from ams_bench.rivals.reservoir import Reservoir, default_capacity, examples_of


@dataclass(eq=False)
class ExperienceReplay(Part, key="er"):
    """Trains on a batch of earlier adversarial examples beside each new one, all weighted alike."""

    capacity: int | None = None
    order = 40  # rescales the supervised terms once they are final, and leaves regularisers alone

    def setup(self) -> None:
        self.buffer = Reservoir(default_capacity(self.step) if self.capacity is None else self.capacity, self.step.seed)

    def prepare(self, batch: Batch) -> None:
        if len(self.buffer) > 1:
            batch.extras.update({f"{self.key}_{k}": v for k, v in self.buffer.sample(self.step.batch_size).items()})

    def edit_loss(self, result: Result) -> None:
        if (x := result.batch.extras.get(f"{self.key}_x")) is not None:
            share = len(x) / (len(x) + len(result.batch.x))
            result.scale(list(result.terms), 1 - share)
            result.terms[self.key] = share * F.cross_entropy(self.step.engine(x.float()), result.batch[f"{self.key}_y"])

    def commit(self, result: Result) -> None:
        self.buffer.offer(examples_of(result))

    def state_dict(self) -> dict[str, Any]:
        return self.buffer.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffer.load_state_dict(state, self.step.device)


@dataclass(eq=False)
class DarkExperienceReplay(ExperienceReplay, key="der"):
    """Keeps the logits of replayed examples near those that they had when they were stored."""

    weight: float = 0.3
    order = 50

    def edit_loss(self, result: Result) -> None:
        if (x := result.batch.extras.get("der_x")) is not None:
            result.terms["der"] = self.weight * F.mse_loss(self.step.engine(x.float()), result.batch["der_z"])
