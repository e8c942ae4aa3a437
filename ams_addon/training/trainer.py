"""The loop around the step: epochs, the schedule, validation, checkpoints and clean stops."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from ams_addon.attacks.attacker import Attacker
from ams_addon.contract.errors import UserError
from ams_addon.contract.inputs import as_floats
from ams_addon.contract.options import Count, Natural, checked
from ams_addon.data.batch import Batch, BatchSource
from ams_addon.data.loader import LoaderBatches
from ams_addon.isolation import forked_randomness, seed_everything
from ams_addon.modules import tensors_of, unwrap
from ams_addon.runtime import ranks
from ams_addon.runtime.acceleration import Acceleration
from ams_addon.storage.checkpoint import WRITE_ONCE, Checkpoint, copy_of
from ams_addon.storage.provenance import Provenance
from ams_addon.storage.saver import Saver
from ams_addon.training.checks.collapse import Collapse, CollapseCheck
from ams_addon.training.checks.guards import Guard, check_samples, count_classes
from ams_addon.training.checks.validation import Validation
from ams_addon.training.log import EpochTotals, LogLine
from ams_addon.training.optimising.schedule import Schedule, ScheduleUnit, build_rates, for_this_hardware
from ams_addon.training.parts import Objective, Part
from ams_addon.training.resuming import StartingWeights, provenance_of
from ams_addon.training.step import Step, ordered_parts

logger = logging.getLogger("ams")


class Trainer:
    """Trains `model`, on the device where it is, with an objective and its parts.

    Args:
        model: takes inputs within the threat model's bounds, and returns logits.
        objective: the base method, such as `TRADES(attack)`.
        parts: its modifications, such as `AMSPart()`.
        optimizer: any optimiser of the model's parameters.
        batches: `Batches`, `MixedBatches` or any DataLoader.
        epochs: the run's length.
        schedule: a `Schedule` or a torch `LRScheduler`; by default the rate stays constant.
        schedule_unit: when to step an `LRScheduler`. By default each "epoch"; but each "step" for `CyclicLR`, and for
            one whose `total_steps` or `T_max` is the run's number of steps.
        validation: held-out (x, y). The epoch that does best on it under PGD-20 is kept as `best_state`.
        validate_every: epochs between validations. The last epoch is always validated.
        recover: an attack of one or two steps is checked for catastrophic overfitting after each epoch. Such an epoch
            is then trained again, from the state before it and with more steps. False only warns.
        acceleration: by default, whatever this hardware gains from. `Acceleration()` is plain float32.
        seed: decides the attacks' starts, augmentation and dropout.
        folder: a checkpoint is kept there after every epoch. A new Trainer of the same run resumes from it, and one
            with other settings, data or weights is refused.
        provenance: a record of the run to keep in the checkpoint, in place of the one made from these arguments.

    Example:
        trainer = Trainer(model, TRADES(PGD()), [AMSPart()], optimizer=optimizer, batches=loader, epochs=200)
        history = trainer.fit()
    """

    @checked
    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        parts: Iterable[Part] = (),
        *,
        optimizer: torch.optim.Optimizer,
        batches: Any,
        epochs: Count,
        schedule: Schedule | LRScheduler | None = None,
        schedule_unit: ScheduleUnit | None = None,
        validation: tuple[Tensor, Tensor] | None = None,
        validate_every: Count = 1,
        recover: bool = True,
        acceleration: Acceleration | None = None,
        seed: Natural = 0,
        folder: str | Path | None = None,
        provenance: Provenance | None = None,
    ) -> None:
        model = unwrap(model)
        all_parts = ordered_parts(objective, parts)
        source: BatchSource = batches if hasattr(batches, "epoch") else LoaderBatches(batches)
        _check_optimizer(optimizer, model)
        device = next(model.parameters()).device
        ranks.broadcast_from_first(tensors_of(model))

        self.epochs = epochs
        self.validate_every = validate_every
        self.recover = recover
        self.history: list[LogLine] = []
        self.best_epoch = 0
        self.best_state: dict[str, Tensor] = {}
        self._validation = None if validation is None else Validation(validation, objective.threat)
        self._rates = build_rates(optimizer, schedule, schedule_unit, len(source), epochs)
        self._checkpoint = None if folder is None else Checkpoint(Path(folder))
        self._provenance = provenance
        self._start: StartingWeights | None = None
        if folder is not None and provenance is None:
            plain = {"epochs": epochs, "seed": seed, "validate_every": validate_every, "recover": recover}
            self._provenance = provenance_of(model, all_parts, self._rates, source, self._validation, **plain)
            self._start = StartingWeights.of(model)
        saved = self._saved_state(model)
        acceleration = acceleration or Acceleration.for_hardware(device, epochs * len(source))
        if saved and saved["device"] == device.type:
            acceleration = acceleration.continuing(Acceleration(**saved["acceleration"]), device)

        with forked_randomness(seed), acceleration.tuned_kernels():  # cuDNN keeps its first choice for a shape
            first = next(iter(source.epoch(1, device)))
            self._guard = self._check_data(model, objective, first)
            self.step = Step(
                model,
                objective,
                all_parts[1:],
                optimizer,
                batches=source,
                batch_size=len(first.x),
                epochs=epochs,
                acceleration=acceleration.checked(model, first.x),
                seed=seed,
            )
            objective.check_model(first)
        self._collapse_check = CollapseCheck(len(first.x))
        self._validation_attacker = Attacker(self.step.evaluated_model(), self.step.acceleration, len(first.x))
        if saved:
            self.load_state_dict(saved)

    def fit(
        self,
        on_step: Callable[[], None] = lambda: None,
        on_epoch: Callable[[LogLine], None] = lambda line: None,
        *,
        save_in_background: bool = False,
    ) -> list[LogLine]:
        """Train the remaining epochs and return the log.

        Args:
            on_step: called after each step.
            on_epoch: gets each line once its checkpoint is safe.
            save_in_background: train on while the checkpoint is written. `on_epoch` then comes a few steps late.

        Raises:
            Stopped: after SIGINT or SIGTERM.
            FloatingPointError: when the loss or the weights stop being finite.
        """
        if self._start is not None:
            self._start.note_under_way(self.step.model)
        saver = Saver(self._checkpoint if ranks.rank() == 0 else None, in_background=save_in_background)

        def after_step() -> None:
            saver.report_if_done()
            on_step()

        with (
            self._guard.catching_signals(),
            self._rates.applied(),
            self.step.acceleration.tuned_kernels(),
            forked_randomness(),
            saver,
        ):
            for epoch in range(len(self.history) + 1, self.epochs + 1):
                line = self._sound_epoch(epoch, after_step)
                saver.wait()
                self._rates.after_epoch(line)
                self._keep_if_best(line)
                self.history.append(line)
                saver.save(self.state_dict, then=partial(on_epoch, line))
        return self.history

    def state_dict(self) -> dict[str, Any]:
        """All that resuming after the last finished epoch needs."""
        step = self.step
        return {
            "provenance": self._provenance and asdict(self._provenance),
            "start": self._start and asdict(self._start),
            "history": self.history,
            "device": step.context.device.type,
            "acceleration": asdict(step.acceleration),
            "model": step.model.state_dict(),
            "optimizer": step.optimizer.state_dict(),
            "loss_scaling": step.context.scaling.state_dict(),
            "scheduler": self._rates.state_dict(),
            "parts": {part.key: part.state_dict() for part in step.parts},
            "best_epoch": self.best_epoch,
            WRITE_ONCE: {f"best-{self.best_epoch}": self.best_state} if self.best_epoch else {},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over what `state_dict` returned."""
        step = self.step
        if set(state["parts"]) != {part.key for part in step.parts}:
            raise UserError(f"The checkpoint was trained with other parts: {', '.join(state['parts'])}.")
        self.history = state["history"]
        self.best_epoch = state["best_epoch"]
        self.best_state = state[WRITE_ONCE].get(f"best-{self.best_epoch}", {})
        step.model.load_state_dict(state["model"])
        with self._rates.applied():
            step.optimizer.load_state_dict(for_this_hardware(state["optimizer"], step.optimizer))
        step.context.scaling.load_state_dict(state.get("loss_scaling", {}))
        if step.graphed:  # the parts are about to get new tensors
            step.graphed.forget()
        self._rates.load_state_dict(state.get("scheduler", {}))
        step.context.epoch = len(self.history)
        with step.weights_laid_out():  # the parts' copies of the model get the layout that they had
            for part in step.parts:
                part.load_state_dict(state["parts"][part.key])

    def _saved_state(self, model: nn.Module) -> dict[str, Any] | None:
        """The folder's checkpoint, if it has one. That of another run is refused."""
        saved = self._checkpoint.load() if self._checkpoint else None
        if len(set(ranks.gather_objects(len(saved["history"]) if saved else 0))) > 1:
            raise UserError("The ranks see different checkpoints. They must share the run's folder.")
        if not (saved and self._checkpoint and self._provenance):
            return None
        path = self._checkpoint.path
        if saved.get("provenance"):
            Provenance(**saved["provenance"]).check_resumed_by(self._provenance, path.parent, "Choose another folder.")
        elif self._start is not None:
            logger.warning("%s did not record its settings and data, so whether they are these is unknown.", path)
        if len(saved["history"]) > self.epochs:
            raise UserError(f"{path} is after epoch {len(saved['history'])}, and this run has {self.epochs}.")
        if self._start is not None and saved.get("start"):
            self._start = StartingWeights(**saved["start"])
            cure = f"Choose another folder, or to reopen that run: model.load_state_dict(torch.load('{path}')['model'])"
            self._start.check_resumed_by(
                model, saved["model"], finished=len(saved["history"]) == self.epochs, cure=cure
            )
        return saved

    def _check_data(self, model: nn.Module, objective: Objective, first: Batch) -> Guard:
        """Check the first batch and the validation images now. The guard checks the later batches."""
        classes = count_classes(model, first.x)
        check_samples(first.x, first.y, objective.threat, classes)
        if self._validation is not None:
            x = as_floats(self._validation.x)
            count_classes(model, x[:2].to(first.x.device))
            check_samples(x, self._validation.y, objective.threat, classes)
        return Guard(objective.threat, classes, first.x.device)

    def _sound_epoch(self, epoch: int, on_step: Callable[[], None]) -> LogLine:
        """Train and validate an epoch, as often as it collapses. Its seconds include the attempts that did."""
        objective = self.step.objective
        started = time.perf_counter()
        while True:
            may_collapse = self.recover and objective.short_attack() is not None
            before = copy_of(self.state_dict()) if may_collapse else None
            with self.step.weights_laid_out():
                line = self._train_epoch(epoch, on_step)
                collapse = self._check_for_collapse()
                if collapse is None or before is None:
                    self.step.end_epoch()
                    line["train_seconds"] = time.perf_counter() - started
                    if collapse is not None:
                        logger.warning("Epoch %d has overfitted catastrophically: %s.", epoch, collapse)
                        line["collapsed"] = True
                    return self._validate(line)
            logger.warning("Epoch %d collapsed: %s. It is trained again with a longer attack.", epoch, collapse)
            self.load_state_dict(before)
            objective.strengthen()

    def _check_for_collapse(self) -> Collapse | None:
        attack = self.step.objective.short_attack()
        return None if attack is None else self._collapse_check.run(self.step.context.engine, attack)

    def _train_epoch(self, epoch: int, on_step: Callable[[], None]) -> LogLine:
        step = self.step
        context = step.context
        kept = f"Epoch {epoch - 1} is saved." if self.history and self._checkpoint else "Nothing was saved."
        progress = f"epoch {epoch}. {kept}"
        totals = EpochTotals(context.device)

        seed_everything(context.seed, epoch, ranks.rank())  # so a checkpoint needs no generator's state
        step.begin_epoch(epoch)
        for position, batch in enumerate(context.batches.epoch(epoch, context.device)):
            self._guard.before_step(batch, position, totals.loss, progress)
            self._rates.before_step((epoch - 1) * len(context.batches) + position)
            rate = step.optimizer.param_groups[0]["lr"]
            totals.add(step(batch))
            self._collapse_check.see(batch)
            self._rates.after_step()
            on_step()
        weights_total = sum(parameter.detach().sum() for parameter in step.parameters)
        self._guard.check(totals.loss + 0 * weights_total, progress)  # the last update may have been the first bad one
        with forked_randomness():
            step.objective.check_model(batch)
        return totals.line(epoch, float(rate), step.parts)

    def _validate(self, line: LogLine) -> LogLine:
        due = line["epoch"] % self.validate_every == 0 or line["epoch"] == self.epochs
        if self._validation is None or not due:
            return line
        seed_everything(0, ranks.rank())  # every epoch meets the same random starts
        return cast(LogLine, line | self._validation.run(self._validation_attacker, self.step.context.batch_size))

    def _keep_if_best(self, line: LogLine) -> None:
        if self._validation is None or "val_pgd20" not in line:
            return
        merit = partial(self._validation.merit, defended=self.step.objective.traits.attacks > 0)
        if not self.best_epoch or merit(line) > merit(self.history[self.best_epoch - 1]):
            state = self.step.evaluated_model().state_dict()
            self.best_epoch = line["epoch"]
            self.best_state = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in state.items()}
        line["best_epoch"] = self.best_epoch


def _check_optimizer(optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
    optimised = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if optimised.isdisjoint(map(id, model.parameters())):
        raise UserError("The optimiser holds none of the model's parameters. Was it built on another model?")
