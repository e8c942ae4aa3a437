"""AMS for a LightningModule."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from ams_addon import AMS
from ams_addon.contract.inputs import Inputs
from ams_addon.contract.options import Count, NonNegative, checked

__all__ = ["AMSCallback"]


class AMSCallback(Callback):
    """Gives the module an `ams` attribute, keeps its stages, and stores its bank in Lightning's checkpoints.

    Args:
        weight: λ.
        interval: by default a tenth of the trainer's `max_epochs`.
        student: picks the network out of the module, if the module's own `forward` does not return the logits.
        options: passed to `AMS`.

    Example:
        Trainer(max_epochs=200, callbacks=[AMSCallback()])
        loss = base_loss + self.ams.loss(x_adv, logits, y)  # in training_step
    """

    @checked
    def __init__(
        self,
        weight: NonNegative = 0.5,
        interval: Count | None = None,
        *,
        student: Callable[[Any], nn.Module] | None = None,
        **options: Any,
    ) -> None:
        self.ams: AMS | None = None
        self._options = {"weight": weight, "interval": interval, **options}
        self._student = student
        self._restored: dict[str, Any] | None = None
        self._open_epoch: int | None = None  # one that has begun and is not counted yet

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        """Tuners, the sanity check and `validate` all run the module's steps before any training starts."""
        if not hasattr(module, "ams"):
            vars(module)["ams"] = _Untaught()

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Attach the teachers of a checkpoint, if one was loaded."""
        self._attach_restored(trainer, module)

    def on_test_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Attach the teachers of a checkpoint, if one was loaded."""
        self._attach_restored(trainer, module)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Attach the `AMS`, now that the model is built and on its device."""
        self._attach(trainer, module)

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, index: int) -> None:
        """A restart skips the epoch hooks of the epoch that it was saved in, so batches tell the epochs apart."""
        if self._open_epoch != trainer.current_epoch:
            self._close_epoch()
        self._open_epoch = trainer.current_epoch

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Count the epoch."""
        self._close_epoch()

    def state_dict(self) -> dict[str, Any]:
        """The bank, for Lightning's checkpoint."""
        return {"bank": self._restored or (self.ams and self.ams.state_dict()), "open_epoch": self._open_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep a checkpoint's bank until there is a model for it."""
        self._restored = state_dict["bank"]
        self._open_epoch = state_dict["open_epoch"]

    def _attach_restored(self, trainer: Trainer, module: LightningModule) -> None:
        if self._restored is not None:
            self._attach(trainer, module)

    def _attach(self, trainer: Trainer, module: LightningModule) -> None:
        student = module if self._student is None else self._student(module)
        if self.ams is None or self.ams.bank.model is not student:
            epochs = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else None
            options: dict[str, Any] = {"epochs": epochs} | self._options
            if self._restored is not None:  # a trainer that only tests has no length
                options |= {"epochs": None, "interval": self._restored["interval"]}
            self.ams = AMS(student, **options)
        if self._restored is not None:
            self.ams.load_state_dict(self._restored)
            self._restored = None
        vars(module)["ams"] = self.ams

    def _close_epoch(self) -> None:
        if self.ams is not None and self._open_epoch is not None:
            self.ams.end_epoch()
        self._open_epoch = None


class _Untaught:
    """The module's `ams` before training starts. There are no teachers yet, so its loss is zero."""

    def loss(self, x_adv: Inputs, logits: Any, labels: Tensor, **_: Any) -> Tensor:
        return labels.new_zeros((), dtype=torch.float32)
