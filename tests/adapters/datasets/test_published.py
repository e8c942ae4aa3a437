import gzip
import pickle
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import scipy.io
import torchvision

from ams_adapters.datasets import load_dataset, published
from ams_addon import UserError
from files import assert_holds, write_tree


def cifar(root, x, y, hundred):
    folder = root / ("cifar-100-python" if hundred else "cifar-10-batches-py")
    folder.mkdir()
    rows = x.transpose(0, 3, 1, 2).reshape(len(x), -1)
    parts = {"train": slice(None)} if hundred else {f"data_batch_{n + 1}": slice(2 * n, 2 * n + 2) for n in range(5)}
    for name, part in (parts | {"test" if hundred else "test_batch": slice(None)}).items():
        (folder / name).write_bytes(
            pickle.dumps({"data": rows[part], "fine_labels" if hundred else "labels": y[part].tolist()})
        )
    names = {"fine_label_names" if hundred else "label_names": list("abcdefghij")}
    (folder / ("meta" if hundred else "batches.meta")).write_bytes(pickle.dumps(names))


def svhn(root, x, y):
    for split in ("train", "test"):
        scipy.io.savemat(root / f"{split}_32x32.mat", {"X": x.transpose(1, 2, 3, 0), "y": np.where(y, y, 10)[:, None]})


def stl10(root, x, y):
    (root / "stl10_binary").mkdir()
    for split in ("train", "test"):
        (root / "stl10_binary" / f"{split}_X.bin").write_bytes(x.transpose(0, 3, 2, 1).tobytes())
        (root / "stl10_binary" / f"{split}_y.bin").write_bytes((y + 1).astype(np.uint8).tobytes())
    (root / "stl10_binary" / "class_names.txt").write_text("\n".join("abcdefghij"))


def mnist(root, x, y):
    for split in ("train", "t10k"):
        (root / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(bytes(16) + x.tobytes()))
        (root / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(bytes(8) + y.astype(np.uint8).tobytes()))


def tiny_imagenet(root, x, y):
    root /= "tiny-imagenet-200"
    write_tree(root / "train", x, y, [f"n{label}/images" for label in y], ".JPEG")
    write_tree(root / "val", x, 0 * y, ["images"], ".JPEG")
    (root / "wnids.txt").write_text("\n".join(f"n{label}" for label in y[::-1]))
    (root / "val" / "val_annotations.txt").write_text("".join(f"{n:02}.JPEG\tn{n}\t0\t0\t9\t9\n" for n in y))


LAYOUTS = {
    "cifar10": (lambda *data: cifar(*data, False), (32, 32, 3)),
    "cifar100": (lambda *data: cifar(*data, True), (32, 32, 3)),
    "svhn": (svhn, (32, 32, 3)),
    "stl10": (stl10, (96, 96, 3)),
    "mnist": (mnist, (28, 28, 1)),
    "tinyimagenet": (tiny_imagenet, (64, 64, 3)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_publishers_layouts(tmp_path, monkeypatch, name):
    write, shape = LAYOUTS[name]
    x, y = np.random.randint(256, size=(10, *shape), dtype=np.uint8), np.arange(10)
    write(tmp_path, x, y)
    if name not in ("mnist", "tinyimagenet"):
        with pytest.raises(UserError, match="whole, unaltered"):  # these ten images fail the publisher's checksum
            load_dataset(None, tmp_path)
        monkeypatch.setattr(
            getattr(torchvision.datasets, name.rstrip("01") if "cifar" in name else name),
            "check_integrity",
            lambda *_: True,
        )
    dataset = load_dataset("cifar10", tmp_path)
    assert dataset.name == name and len(dataset.classes) == 10
    assert_holds(dataset.train, x, y)
    assert_holds(dataset.test, x, y)
    assert load_dataset(None, tmp_path, image_size=16).input_shape[1:] == (16, 16)


def test_a_failed_download_names_the_way_round(tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.CIFAR10, "url", (tmp_path / "absent.tar.gz").as_uri())
    with pytest.raises(OSError, match=r"Could not download cifar10.*--data"):
        load_dataset("cifar10")


def test_those_who_start_together_download_once(tmp_path, monkeypatch):
    x, y = np.random.randint(256, size=(10, 28, 28, 1), dtype=np.uint8), np.arange(10)
    downloads = []

    def slow_download(root):
        downloads.append(root)
        time.sleep(0.5)
        mnist(root, x, y)

    monkeypatch.setenv("AMS_CACHE", str(tmp_path))
    monkeypatch.setitem(published._LAYOUTS, "mnist", replace(published._LAYOUTS["mnist"], download=slow_download))
    with ThreadPoolExecutor(3) as pool:
        for dataset in pool.map(load_dataset, ["mnist"] * 3):
            assert_holds(dataset.train, x, y)
    assert len(downloads) == 1


def test_tiny_imagenet_with_its_val_sorted_into_class_folders(tmp_path):
    x, y = np.random.randint(256, size=(10, 64, 64, 3), dtype=np.uint8), np.arange(10)
    tiny_imagenet(tmp_path, x, y)
    shutil.rmtree(tmp_path / "tiny-imagenet-200/val/images")
    write_tree(tmp_path / "tiny-imagenet-200/val", x, y, [f"n{label}" for label in y], ".JPEG")
    assert_holds(load_dataset(None, tmp_path).test, x, y)
