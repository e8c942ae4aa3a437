"""The loop around the step: epochs, the schedule, validation, checkpoints and clean stops."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ams_addon.isolation import eval_mode, forked_randomness, seed_everything
from ams_addon.outputs import label_distribution, looks_like_probabilities
from ams_addon.snapshot import tensors_of, unwrap
from ams_addon.training import ranks
from ams_addon.training.acceleration import Acceleration
from ams_addon.training.batches import Batch, BatchSource, LoaderBatches
from ams_addon.training.checkpoint import WRITE_ONCE, Checkpoint
from ams_addon.training.parts import Objective, Part
from ams_addon.training.schedule import Schedule
from ams_addon.training.step import Step
from ams_addon.training.stopping import Stopped, stop_requests
from ams_addon.training.validation import validate

STEPS_BETWEEN_CHECKS = 50  # looking at the loss makes the host wait for the device


class Trainer:
    """Trains `model`, on the device where it is, with an objective and its parts.

    Args:
        batches: `Batches`, `MixedBatches` or any DataLoader.
        schedule: scales the optimiser's learning rate; by default it stays constant.
        validation: held-out (x, y). The epoch with the best PGD-20 accuracy on it is kept as `best_state`.
        validate_every: epochs between validations. The last epoch is always validated.
        acceleration: by default, whatever this hardware gains from. `Acceleration()` is plain float32.
        folder: a checkpoint is kept there after every epoch, and a new Trainer resumes from it.
    """

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        parts: Iterable[Part] = (),
        *,
        optimizer: torch.optim.Optimizer,
        batches: Any,
        epochs: int,
        schedule: Schedule | None = None,
        validation: tuple[Tensor, Tensor] | None = None,
        validate_every: int = 1,
        acceleration: Acceleration | None = None,
        seed: int = 0,
        folder: str | Path | None = None,
    ) -> None:
        if epochs < 1 or validate_every < 1:
            raise ValueError(f"epochs and validate_every must be at least 1, not {epochs} and {validate_every}.")
        model = unwrap(model)
        source: BatchSource = batches if hasattr(batches, "epoch") else LoaderBatches(batches)
        self.schedule, self.validation, self.validate_every = schedule, validation, validate_every
        self.history: list[dict[str, Any]] = []
        self.best_epoch = 0
        self.best_state: dict[str, Tensor] = {}
        self._base_rates = [group["lr"] for group in optimizer.param_groups]
        self._checkpoint = None if folder is None else Checkpoint(Path(folder))
        saved = self._checkpoint.load() if self._checkpoint else None
        if len(set(ranks.gather_objects(len(saved["history"]) if saved else 0))) > 1:
            raise ValueError("The ranks see different checkpoints. They must share the run's folder.")

        device = next(model.parameters()).device
        ranks.adopt_first_ranks(tensors_of(model))
        with forked_randomness(seed):
            first = next(iter(source.epoch(1, device)))
            _check_first_batch(model, objective, first)
            if saved and saved["device"] == device.type:
                acceleration = Acceleration(**saved["acceleration"])
            elif acceleration is None:
                acceleration = Acceleration.for_hardware(device, epochs * len(source))
            self.step = Step(
                model,
                objective,
                parts,
                optimizer,
                batches=source,
                batch_size=len(first.x),
                epochs=epochs,
                acceleration=acceleration.checked(model, first.x),
                seed=seed,
            )
        evaluated = self.step.evaluated_model()
        self._judge = self.step.engine if evaluated is model else self.step.acceleration.engine(evaluated, len(first.x))
        if saved:
            self.load_state_dict(saved)

    def fit(
        self,
        on_step: Callable[[], None] = lambda: None,
        on_epoch: Callable[[dict[str, Any]], None] = lambda record: None,
    ) -> list[dict[str, Any]]:
        """Train the remaining epochs and return the log. `on_epoch` gets each line once its checkpoint is safe.

        Raises:
            Stopped: after SIGINT or SIGTERM.
            FloatingPointError: when the loss or the weights stop being finite.
        """
        step = self.step
        with stop_requests() as stop, forked_randomness(), step.acceleration.tuned_kernels():
            for epoch in range(len(self.history) + 1, step.epochs + 1):
                seed_everything(step.seed, epoch, ranks.rank())  # so a checkpoint needs no generator's state
                record = self._train_epoch(epoch, stop, on_step)
                if self.validation is not None and (epoch % self.validate_every == 0 or epoch == step.epochs):
                    seed_everything(0, ranks.rank())  # every epoch meets the same random starts
                    record |= validate(self._judge, *self.validation, step.objective.threat, step.batch_size)
                    if not self.best_epoch or record["val_pgd20"] > self.history[self.best_epoch - 1]["val_pgd20"]:
                        state = step.evaluated_model().state_dict()
                        self.best_epoch, self.best_state = epoch, {k: v.to("cpu", copy=True) for k, v in state.items()}
                self.history.append(record)
                if self._checkpoint and ranks.rank() == 0:
                    self._checkpoint.save(self.state_dict())
                on_epoch(record)
        return self.history

    def state_dict(self) -> dict[str, Any]:
        step = self.step
        return {
            "history": self.history,
            "device": step.device.type,
            "acceleration": asdict(step.acceleration),
            "model": step.model.state_dict(),
            "optimizer": step.optimizer.state_dict(),
            "parts": {part.key: part.state_dict() for part in step.parts},
            "best_epoch": self.best_epoch,
            WRITE_ONCE: {f"best-{self.best_epoch}": self.best_state} if self.best_epoch else {},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        step = self.step
        if set(state["parts"]) != {part.key for part in step.parts}:
            raise ValueError(f"The checkpoint was trained with other parts: {', '.join(state['parts'])}.")
        step.model.load_state_dict(state["model"])
        step.optimizer.load_state_dict(state["optimizer"])
        for parameter, slots in step.optimizer.state.items():  # fused optimisers need their state laid out alike
            for name, slot in slots.items():
                if isinstance(slot, Tensor) and slot.shape == parameter.shape and slot.ndim == 4:
                    slots[name] = torch.empty_like(parameter).copy_(slot)
        for part in step.parts:
            part.load_state_dict(state["parts"][part.key])
        self.history, self.best_epoch = state["history"], state["best_epoch"]
        self.best_state = state[WRITE_ONCE].get(f"best-{self.best_epoch}", {})

    def _train_epoch(self, epoch: int, stop: threading.Event, on_step: Callable[[], None]) -> dict[str, Any]:
        step, started, images = self.step, time.perf_counter(), 0
        sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=step.device))
        step.begin_epoch(epoch)
        for position, batch in enumerate(step.batches.epoch(epoch, step.device)):
            # Ranks must agree on when to stop, so they look only at fixed steps.
            if position % STEPS_BETWEEN_CHECKS == 0 or (stop.is_set() and ranks.world_size() == 1):
                self._check(sums["loss"], stop.is_set())
            self._set_rates((epoch - 1) * len(step.batches) + position)
            result = step(batch)
            for name, value in {"loss": result.loss, **result.terms, **result.metrics}.items():
                sums[name] = torch.add(sums[name], value, alpha=len(batch.x))
            images += len(batch.x)
            on_step()
        self._check(sums["loss"] + 0 * sum(parameter.detach().sum() for parameter in step.parameters), stop=False)
        images = int(ranks.total(torch.tensor(images, device=step.device)))
        record: dict[str, Any] = {"epoch": epoch, "teachers": 0, "lr": float(step.optimizer.param_groups[0]["lr"])}
        record |= {name: (ranks.total(value) / images).tolist() for name, value in sums.items()}
        for part in step.parts:
            record |= part.report()
        step.end_epoch()
        return record | {"train_images": images, "train_seconds": time.perf_counter() - started}

    def _set_rates(self, done: int) -> None:
        if self.schedule is not None:
            factor, momentum = self.schedule.at(done, len(self.step.batches), self.step.epochs)
            for group, base_rate in zip(self.step.optimizer.param_groups, self._base_rates, strict=True):
                group["lr"] = base_rate * factor
                if momentum is not None and group.get("momentum"):
                    group["momentum"] = momentum

    def _check(self, loss: Tensor, stop: bool) -> None:
        diverged, stopping = ranks.total(torch.stack([~loss.isfinite(), torch.full_like(loss, stop).bool()]).int())
        kept = f"Epoch {len(self.history)} is saved." if self.history and self._checkpoint else "Nothing was saved."
        if diverged:
            raise FloatingPointError(f"The loss is not finite in epoch {self.step.epoch}. {kept} Try a lower rate.")
        if stopping:
            raise Stopped(f"Stopped in epoch {self.step.epoch}. {kept}")


def _check_first_batch(model: nn.Module, objective: Objective, batch: Batch) -> None:
    objective.threat.check_inputs(batch.x)
    with torch.no_grad(), eval_mode(model):
        logits = Acceleration().engine(model)(batch.x[:2])
    if looks_like_probabilities(logits):
        raise ValueError("The model returns probabilities. Remove its softmax: training needs logits.")
    if batch.y is not None:
        label_distribution(batch.y, len(batch.y), logits.shape[1], ignore_index=-(2**31), check=True)
