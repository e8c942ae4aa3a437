import os
import tempfile

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests are tiny, and run in parallel
os.environ["AMS_CACHE"] = tempfile.mkdtemp(prefix="ams-cache-")

import numpy as np
import pytest
import torch
from hypothesis import settings

from support import digits

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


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
