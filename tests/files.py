"""Small data sets as files."""

import numpy as np
import torch
from PIL import Image

X = np.random.default_rng(0).integers(256, size=(24, 8, 8, 3), dtype=np.uint8)


Y = np.arange(24) % 3


GREY = X[..., 0]


def saved(folder, x=X, y=Y, save=np.savez):
    save(folder / "data.npz", x_train=x, y_train=y, x_test=x[:6], y_test=y[:6])
    return folder / "data.npz"


def assert_holds(pool, x=X, y=Y):
    images, labels = pool.read()
    assert np.array_equal(images.permute(0, 2, 3, 1), x) and labels.tolist() == y.tolist()
    assert (images.dtype, labels.dtype) == (torch.uint8, torch.int64)


def write_tree(root, x=X, y=Y, names=("cat", "dog", "fox"), suffix=".png"):
    for index, (image, label) in enumerate(zip(x, y, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / names[label] / f"{index:02}{suffix}", "PNG")
    order = np.argsort(y, kind="stable")
    return x[order], y[order]
