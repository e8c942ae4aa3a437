"""A uniform sample of everything offered so far, for the replay methods."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ams_addon.runtime import ranks
from ams_addon.training import Result, StepContext

Examples = dict[str, Tensor]  # "x", the labels "y", the logits "z" and whatever else, a row for each example


def examples_of(result: Result) -> Examples:
    """A step's adversarial examples from all ranks. Random starts leave the 8-bit grid, hence float16."""
    fields = {"x": result.batch["x_adv"].half(), "y": result.batch.labels, "z": result.outputs["logits_adv"]}
    return {name: ranks.concatenate(tensor.detach().clone()) for name, tensor in fields.items()}


def join(pieces: list[Examples]) -> Examples:
    """One after the other."""
    return {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}


def select(examples: Examples, rows: Any) -> Examples:
    """Those that `rows` index."""
    return {name: tensor[rows] for name, tensor in examples.items()}


def draw(examples: Examples, size: int, count: int) -> Examples:
    """Up to `count` of the first `size` examples, without replacement."""
    generator = np.random.default_rng(np.random.randint(2**31))  # the legacy `choice` would shuffle the whole buffer
    rows = torch.from_numpy(generator.choice(size, min(count, size), replace=False))
    return select(examples, rows.to(examples["y"].device, non_blocking=True))


def default_capacity(step: StepContext) -> int:
    """A twentieth of what the run sees: the paper's 500,000 for 200 epochs of CIFAR-10."""
    return max(1, step.epochs * len(step.batches) * step.batch_size * ranks.world_size() // 20)


class Reservoir:
    """Storage grows as it fills. Which examples stay depends only on the seed, so all ranks hold the same."""

    def __init__(self, capacity: int, seed: int) -> None:
        self.capacity = capacity
        self.seed = seed
        self.seen = 0
        self._storage: Examples = {}

    def __len__(self) -> int:
        return min(self.seen, self.capacity)

    def contents(self) -> Examples:
        """All that it holds."""
        return select(self._storage, slice(len(self)))

    def sample(self, count: int) -> Examples:
        """Up to `count` different examples."""
        return draw(self._storage, len(self), count)

    def offer(self, examples: Examples) -> None:
        """Give each of these the chance to stay that every earlier one has had."""
        arrivals = self.seen + np.arange(len(examples["y"]))
        draws = np.random.default_rng((self.seed, self.seen)).integers(arrivals + 1)
        slots = np.where(arrivals < self.capacity, arrivals, draws)
        winners = {slot: row for row, slot in enumerate(slots.tolist()) if slot < self.capacity}  # the last one wins
        self.seen += len(arrivals)
        moves = torch.tensor([list(winners), list(winners.values())], dtype=torch.long)
        targets, sources = moves.to(examples["y"].device, non_blocking=True)
        for name, tensor in examples.items():
            self._storage[name] = self._with_room(self._storage.get(name, tensor[:0]))
            self._storage[name][targets] = tensor[sources]

    def state_dict(self) -> dict[str, Any]:
        """What it holds, without the room to grow, and how many examples it has seen."""
        has_room = len(self) < self.capacity
        contents = {name: tensor.to("cpu", copy=has_room) for name, tensor in self.contents().items()}
        return {"seen": self.seen, "contents": contents}

    def load_state_dict(self, state: dict[str, Any], device: torch.device) -> None:
        """Take over what `state_dict` returned, onto `device`."""
        self.seen = state["seen"]
        self._storage = {name: tensor.to(device) for name, tensor in state["contents"].items()}

    def _with_room(self, stored: Tensor) -> Tensor:
        if len(stored) >= len(self):
            return stored
        grown = stored.new_empty(min(2 * len(self), self.capacity), *stored.shape[1:])
        grown[: len(stored)] = stored
        return grown
