"""Real processes, killed in the middle of a write."""

import signal
import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ams_bench.runs.folder import Run
from ams_bench.training.job import train
from support import quick_config, slow

# The process signals itself as the named file is about to be put in place, so the signal always lands.
SELF_KILLING = """
import os, pathlib, sys
from ams_bench.__main__ import main

folder, name, count, number = sys.argv[1:5]
replace, seen = pathlib.Path.replace, []

def replace_or_die(partial, target):
    if str(target).startswith(folder) and target.name.startswith(name):
        seen.append(target)
        if len(seen) == int(count):
            os.kill(os.getpid(), int(number))
    return replace(partial, target)

pathlib.Path.replace = replace_or_die
sys.argv = ["ams", *sys.argv[5:]]
main()
"""


@pytest.mark.parametrize("recipe", ["cifar10-trades-awp-ema-ams", slow("cifar10-advcl-ams")])
def test_kills_at_any_moment_change_nothing(recipe, digits_file, tmp_path):
    config = quick_config(recipe, digits_file, "epochs=8", "accelerate=true")
    unbroken = train(config, tmp_path / "unbroken")
    folder = tmp_path / "killed"
    for name, count, number, status in [
        ("ams-teacher", 2, signal.SIGKILL, -signal.SIGKILL),
        ("checkpoint.pt", 3, signal.SIGKILL, -signal.SIGKILL),
        ("metrics.jsonl", 3, signal.SIGTERM, 130),
        ("final.safetensors", 1, signal.SIGKILL, -signal.SIGKILL),
    ]:
        command = [sys.executable, "-c", SELF_KILLING, folder, name, str(count), str(int(number))]
        command += ["train", unbroken.folder / "config.yaml", "--out", folder]
        process = subprocess.run(command, capture_output=True, text=True)
        assert process.returncode == status and "Traceback" not in process.stderr, process.stderr
        assert not Run.open(folder).finished

    resumed = train(config, folder)
    for name in ("best", "final"):
        assert resumed.weights_path(name).read_bytes() == unbroken.weights_path(name).read_bytes()
    assert [line["loss"] for line in resumed.history] == [line["loss"] for line in unbroken.history]
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == list(range(1, 9)) and not list(folder.rglob("*.ams-partial"))
