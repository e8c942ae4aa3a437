import importlib.util
import os
import tempfile
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests are tiny, and run in parallel
if not os.environ.get("AMS_TEST_GPU"):  # most tests count on a CPU's exact bits; `./run test` then runs those for a GPU
    os.environ.update(CUDA_VISIBLE_DEVICES="", AMS_DEVICE="cpu")
os.environ["AMS_CACHE"] = tempfile.mkdtemp(prefix="ams-cache-")

import numpy as np
import pytest
import torch
from hypothesis import settings

from support import digits, force_bf16

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure():
    """ART writes its configuration on first import, and parallel workers would read it half-written."""
    if importlib.util.find_spec("art") and not (Path.home() / ".art" / "config.json").exists():
        importlib.import_module("art")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    np.random.seed(0)


@pytest.fixture(scope="session")
def digits_file(tmp_path_factory):
    """Real images, few and small: 200 digits to train on and 60 to test."""
    x, y = (tensor.numpy() for tensor in digits(260))
    path = tmp_path_factory.mktemp("data") / "digits.npz"
    np.savez(path, x_train=x[:200], y_train=y[:200], x_test=x[200:], y_test=y[200:])
    return path


@pytest.fixture(params=[True, False], ids=["bf16", "float32"])
def bf16(request, monkeypatch):
    """Runs a test on both default paths, whatever this CPU has."""
    force_bf16(monkeypatch, request.param)
    return request.param


@pytest.fixture
def ams(monkeypatch, tmp_path, digits_file):
    """Runs a command line in the test's folder, and returns all that it printed. DATA stands for the digits."""
    from terminal import run_ams

    monkeypatch.chdir(tmp_path)
    return lambda line, **options: run_ams(line.replace("DATA", str(digits_file)), **options)
