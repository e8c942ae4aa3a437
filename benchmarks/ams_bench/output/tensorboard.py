"""Mirrors a run's log to TensorBoard."""

from collections.abc import Sequence
from pathlib import Path

from ams_addon.training import LogLine


class TensorBoardLog:
    """A context manager. It writes the whole log anew, and tells readers to forget what earlier starts wrote."""

    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow to import

        self._writer = SummaryWriter(str(folder), purge_step=1)
        self._written = 0

    def __enter__(self) -> "TensorBoardLog":
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.close()

    def catch_up(self, history: Sequence[LogLine]) -> None:
        """Write the lines that are new."""
        for line in history[self._written :]:
            for name, value in line.items():
                if isinstance(value, int | float) and name != "epoch":
                    self._writer.add_scalar(name, value, line["epoch"])
        self._written = len(history)
        self._writer.flush()
