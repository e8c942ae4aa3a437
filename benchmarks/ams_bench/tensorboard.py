"""Mirrors a run's log to TensorBoard."""

from pathlib import Path
from typing import Any


class TensorBoardLog:
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow to import

        for stale in folder.glob("events.out.tfevents.*"):  # written anew from the log, so each epoch shows once
            stale.unlink()
        self._writer, self._written = SummaryWriter(str(folder)), 0

    def __enter__(self) -> "TensorBoardLog":
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.close()

    def catch_up(self, history: list[dict[str, Any]]) -> None:
        for record in history[self._written :]:
            for name, value in record.items():
                if isinstance(value, int | float) and name != "epoch":
                    self._writer.add_scalar(name, value, record["epoch"])
        self._written = len(history)
        self._writer.flush()
