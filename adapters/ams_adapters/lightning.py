"""AMS for a LightningModule."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from ams_addon import AMS


class AMSCallback(Callback):
    """Gives the module an `ams` attribute, keeps its stages, and stores its bank in Lightning's checkpoints.

        Trainer(max_epochs=200, callbacks=[AMSCallback()])
        loss = base_loss + self.ams.loss(x_adv, logits, y)   # in training_step

    Args:
        interval: by default a tenth of the trainer's `max_epochs`.
        student: picks the network out of the module, if the module's own `forward` does not return the logits.
        options: passed to `AMS`.
    """

    def __init__(
        self,
        weight: float = 0.5,
        interval: int | None = None,
        *,
        student: Callable[[Any], nn.Module] = lambda module: module,
        **options: Any,
    ) -> None:
        self._options, self._student = {"weight": weight, "interval": interval, **options}, student
        self.ams: AMS | None = None
        self._restored: dict[str, Any] | None = None
        self._open_epoch: int | None = None

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        student = self._student(module)
        if self.ams is None or self.ams.bank.model is not student:
            epochs = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else None
            self.ams = AMS(student, **{"epochs": epochs, **self._options})
        if self._restored is not None:
            self.ams.load_state_dict(self._restored)
            self._restored = None
        module.ams = self.ams  # type: ignore[assignment]

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self._open_epoch is not None and self._open_epoch < trainer.current_epoch:
            self.on_train_epoch_end(trainer, module)  # resumed from a checkpoint saved just before that hook
        self._open_epoch = trainer.current_epoch

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.ams is not None and self._open_epoch is not None:
            self.ams.end_epoch()
        self._open_epoch = None

    def state_dict(self) -> dict[str, Any]:
        return {"bank": self._restored or (self.ams and self.ams.state_dict()), "open_epoch": self._open_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored, self._open_epoch = state_dict["bank"], state_dict["open_epoch"]
