"""Runs `ams` in this process, as a user types it."""

import contextlib
import csv
import io
import logging
import shlex
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from ams_addon.training import Trainer
from ams_bench.__main__ import main
from support import digits

SMALL = "--set model=small --set epochs=3 --set batch_size=20 --set attack.steps=1 --set eps=0.05 --set augment=none"


def run_ams(line, fails=False):
    """All that the command printed. `fails` says whether it must end in an error; None accepts either."""
    output = io.StringIO()
    handler = logging.StreamHandler(output)
    logging.getLogger("ams").addHandler(handler)
    try:
        with (
            mock.patch.object(sys, "argv", ["ams", *shlex.split(line)]),
            contextlib.redirect_stdout(output),
            contextlib.redirect_stderr(output),
            pytest.raises(SystemExit) as stop,
        ):
            main()
    finally:
        logging.getLogger("ams").removeHandler(handler)
    printed = output.getvalue() + str(stop.value.code or "")
    assert fails in (None, bool(stop.value.code)), printed
    return printed


@contextlib.contextmanager
def interrupted_after(epochs):
    """A block in which Ctrl-C comes at the start of the next epoch."""
    train_epoch = Trainer._train_epoch

    def train_or_stop(trainer, epoch, *arguments):
        if epoch > epochs:
            raise KeyboardInterrupt
        return train_epoch(trainer, epoch, *arguments)

    with mock.patch.object(Trainer, "_train_epoch", train_or_stop):
        yield


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines()))


def digit_arrays(train=200, test=100):
    """Digits as bytes, by their usual keys."""
    x, y = (tensor.numpy() for tensor in digits(train + test))
    x = (255 * x).round().astype(np.uint8)
    return {"x_train": x[:train], "y_train": y[:train], "x_test": x[train:], "y_test": y[train:]}


def edit_npz(path, **changes):
    with np.load(path) as file:
        arrays = dict(file)
    np.savez(path, **arrays | changes)
