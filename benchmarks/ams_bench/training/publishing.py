"""Writes what people read of a run: its log and its weights. All of it derives from the checkpoint."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

from torch import Tensor

from ams_adapters.weights.ours import Weights
from ams_addon.forgetting import ForgettingTracker
from ams_addon.methods.advcl import ContrastiveModel
from ams_addon.storage.provenance import Lineage
from ams_addon.training import Trainer
from ams_bench.devices import device_name
from ams_bench.output.tensorboard import TensorBoardLog
from ams_bench.runs.folder import Run
from ams_bench.runs.forgetting import save_forgetting


class Publisher:
    """Keeps a run's files level with its trainer, so that a kill halfway is mended on resume."""

    def __init__(self, run: Run, trainer: Trainer, lineage: Lineage, stack: ExitStack) -> None:
        self._run = run
        self._trainer = trainer
        self._lineage = lineage
        self._board = stack.enter_context(TensorBoardLog(run.folder / "tensorboard"))
        self._published_best = 0

    def catch_up(self) -> None:
        """Write the log, and the best weights if they are new."""
        trainer = self._trainer
        if not trainer.history:
            return
        self._run.write_history(trainer.history)
        self._board.catch_up(trainer.history)
        if trainer.best_epoch != self._published_best:
            self._save("best", trainer.best_state)
            self._published_best = trainer.best_epoch

    def finish(self) -> None:
        """Write the rest. Where nothing was validated, the best epoch is the last."""
        step = self._trainer.step
        for part in step.parts:
            if isinstance(part, ForgettingTracker):
                save_forgetting(part, self._run.folder)
        model = step.evaluated_model()
        state = (model.encoder() if isinstance(model, ContrastiveModel) else model).state_dict()
        if not self._trainer.best_epoch:
            self._save("best", state)
        self._save("final", state)
        record = self._run.record
        if record.version > 1 and not self._run.finished:  # it may have resumed elsewhere, or lost its graph
            device = device_name(step.context.device)
            self._run.write_record(replace(record, acceleration=step.acceleration, device=device))
        self._run.mark_finished()

    def _save(self, checkpoint: str, state: Mapping[str, Tensor]) -> None:
        run = self._run
        path = run.weights_path(checkpoint)
        if run.finished and path.exists():  # stored results know it by its bytes
            return
        record = run.record
        weights = Weights(state, record.network, not run.config.pretrains, record.classes, record.input_shape)
        selection = Lineage(selected_on_test=checkpoint == "best" and run.config.select == "test")
        replace(
            weights,
            lineage=self._lineage.followed_by(selection),
            run=record.identity,
            pixel_range=run.config.pixel_range,
        ).save(path)
