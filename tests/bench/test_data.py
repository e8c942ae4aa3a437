import contextlib
import gzip
import io
import pickle
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import scipy.io
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ams_bench.data import folders, load_dataset
from ams_bench.data.dataset import held_out_rows, read
from ams_bench.data.generated import load_generated

X = np.random.default_rng(0).integers(256, size=(24, 8, 8, 3), dtype=np.uint8)
Y = np.arange(24) % 3
GREY = X[..., 0]


def saved(folder, x=X, y=Y, save=np.savez):
    save(folder / "data.npz", x_train=x, y_train=y, x_test=x[:6], y_test=y[:6])
    return folder / "data.npz"


def assert_holds(pool, x=X, y=Y):
    images, labels = read(pool)
    assert np.array_equal(images.permute(0, 2, 3, 1), x) and labels.tolist() == y.tolist()
    assert (images.dtype, labels.dtype) == (torch.uint8, torch.int64)


@pytest.mark.parametrize(
    "variant",
    [
        {"x": X.transpose(0, 3, 1, 2)},
        {"x": np.asfortranarray(X)},
        *({"x": (X / 255).astype(kind)} for kind in ("f2", "f4", ">f8")),
        *({"x": X.astype(kind)} for kind in ("f4", "i8")),
        *({"y": Y.astype(kind)} for kind in ("u1", ">i2", "u8", "f4")),
        {"y": Y[:, None]},
        *({"y": np.eye(3, dtype=kind)[Y]} for kind in (float, bool)),
        {"save": np.savez_compressed},
    ],
)
def test_arrays_as_people_save_them(tmp_path, variant):
    assert_holds(load_dataset(None, saved(tmp_path, **variant)).train)


@pytest.mark.parametrize("x", [GREY, GREY[:, None], GREY[..., None]])
def test_greyscale(tmp_path, x):
    assert_holds(load_dataset(None, saved(tmp_path, x)).train, GREY[..., None])


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ({"x": (X / 255 - 0.5) / 0.25}, "normalised"),
        ({"x": X / 100.1}, "normalised"),
        ({"x": X * np.nan}, "NaN"),
        ({"x": X.reshape(24, -1)}, "shaped"),
        ({"x": X[:, :3]}, "shaped"),
        ({"y": Y - 1}, "-1"),
        ({"y": Y * 10**9}, "whole numbers"),
        ({"y": Y[:20]}, "24 images and 20 labels"),
        ({"y": Y.astype(str)}, "class numbers"),
        ({"y": Y.astype(object)}, "data.npz"),
    ],
)
def test_bad_arrays_are_named(tmp_path, variant, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(None, saved(tmp_path, **variant))


@given(st.integers(0, 10**4), st.binary(min_size=1, max_size=4), st.booleans())
def test_a_damaged_archive_gives_the_same_data_or_a_message(tmp_path_factory, position, noise, cut):
    path = saved(tmp_path_factory.getbasetemp(), save=np.savez_compressed)
    content = path.read_bytes()
    position %= len(content)
    path.write_bytes(content[:position] + (b"" if cut else noise + content[position + len(noise) :]))
    with contextlib.suppress(ValueError):
        assert_holds(load_dataset(None, path).train)


def test_an_array_that_claims_to_be_huge_is_refused_unread(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": (10**12, 32, 32, 3)})
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("x_train.npy", header.getvalue())
    with pytest.raises(ValueError, match=r"huge.npz"):
        load_dataset(None, tmp_path / "huge.npz")


def write_tree(root, x=X, y=Y, names=("cat", "dog", "fox"), suffix=".png"):
    for index, (image, label) in enumerate(zip(x, y, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / names[label] / f"{index:02}{suffix}", "PNG")
    order = np.argsort(y, kind="stable")
    return x[order], y[order]


@pytest.mark.parametrize("streamed", [False, True])
def test_folders_as_desktops_leave_them(tmp_path, monkeypatch, streamed):
    monkeypatch.setattr(folders, "MAX_RESIDENT_BYTES", 0 if streamed else 2**30)
    expected = write_tree(tmp_path / "Train", suffix=".PNG")
    write_tree(tmp_path / "val", X[1:3], Y[1:3])
    write_tree(tmp_path / "Train" / ".ipynb_checkpoints")
    (tmp_path / "Train" / "New folder").mkdir()
    for stray in (".DS_Store", "cat/._00.PNG", "cat/Thumbs.db", "dog/notes.txt"):
        (tmp_path / "Train" / stray).write_text("junk")
    dataset = load_dataset(None, tmp_path)
    assert dataset.classes == ["cat", "dog", "fox"] and dataset.train.resident != streamed
    assert_holds(dataset.train, *expected)
    assert_holds(dataset.test, X[1:3], Y[1:3])
    (tmp_path / "Train" / "fox" / "00.png").write_text("<html>")
    with pytest.raises(ValueError, match=r"00.png is not a readable image"):
        read(load_dataset(None, tmp_path).train)


def test_every_kind_of_image_looks_as_it_does_in_a_viewer(tmp_path):
    grey, sideways = Image.fromarray(GREY[0]), Image.Exif()
    sideways[0x0112] = 6
    for mode in ("L", "LA", "P", "RGB", "RGBA"):
        grey.convert(mode).save(tmp_path / f"{mode}.png")
    Image.fromarray(GREY[0].astype(np.uint16) * 257).save(tmp_path / "deep.png")
    grey.rotate(90).save(tmp_path / "turned.png", exif=sideways)
    Image.new("RGBA", (20, 13), (9, 9, 9, 0)).save(tmp_path / "z-clear.png")
    images = read(load_dataset(None, tmp_path).train)[0]
    assert images.shape == (8, 3, 8, 8) and (images[:7] == torch.tensor(GREY[0])).all() and (images[7] == 255).all()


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
        with pytest.raises(ValueError, match="whole, unaltered"):  # these ten images fail the publisher's checksum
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
    assert load_dataset(None, tmp_path, image_size=16).image_shape[1:] == (16, 16)


def test_a_failed_download_names_the_way_round(tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.CIFAR10, "url", (tmp_path / "absent.tar.gz").as_uri())
    with pytest.raises(OSError, match=r"Could not download cifar10.*--data"):
        load_dataset("cifar10")


@pytest.mark.parametrize(("count", "held"), [(200, 20), (50_000, 1024)])
def test_the_held_out_split_is_a_stratified_tenth_whatever_the_seed(count, held):
    from ams_addon.training import Pool

    labels = (np.arange(count) % 10).clip(max=5)
    rows = held_out_rows(Pool(labels, labels))
    np.random.seed(1)
    assert np.array_equal(rows, held_out_rows(Pool(labels, labels))) and len(set(rows)) == held
    assert np.abs(np.bincount(labels[rows]) - held * np.bincount(labels) / count).max() <= 1


def test_generated_files_as_they_are_downloaded(tmp_path):
    real = load_dataset(None, saved(tmp_path))
    np.savez_compressed(tmp_path / "1m.npz", image=X, label=Y.astype(np.uint8))
    X.tofile(tmp_path / "sorted_images.bin")
    np.save(tmp_path / "sorted_labels.npy", Y)
    for name in ("1m.npz", "1m.npz", "sorted_images.bin"):
        pool = load_generated(tmp_path / name, None, real)
        assert isinstance(pool.images, np.memmap)
        assert_holds(pool)
    expected = write_tree(tmp_path / "tree", names="012")
    assert_holds(load_generated(tmp_path / "tree", None, real), *expected)
    Image.new("RGB", (9, 8)).save(tmp_path / "tree" / "2" / "odd.png")
    with pytest.raises(ValueError, match=r"odd\.png is 9×8"):
        load_generated(tmp_path / "tree", None, real)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [({"image": X, "label": Y + 1}, "label 3"), ({"image": X[:, :6], "label": Y}, "shaped"), ({"x": X}, "'image'")],
)
def test_generated_files_that_do_not_fit_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        load_generated(tmp_path / "bad.npz", None, load_dataset(None, saved(tmp_path)))


def test_the_disk_is_checked_for_room_before_unpacking(tmp_path, monkeypatch):
    np.savez(tmp_path / "big.npz", image=X[::-1], label=Y)
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=100))
    with pytest.raises(OSError, match="AMS_CACHE"):
        load_generated(tmp_path / "big.npz", None, load_dataset(None, saved(tmp_path)))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_anonymous_memory_is_flat_in_the_size_of_a_generated_file(tmp_path):
    for count in (100_000, 1_000_000):
        np.savez(tmp_path / f"{count}.npz", image=np.zeros((count, 8, 8, 3), np.uint8), label=np.zeros(count, np.int64))
    code = """if True:
        import re, sys, pathlib
        from ams_addon.training import MixedBatches
        from ams_bench.data import load_dataset
        from ams_bench.data.generated import load_generated
        folder = pathlib.Path(sys.argv[1])
        real = load_dataset(None, folder / "data.npz")
        for name in ("100000.npz", "1000000.npz"):
            mixer = MixedBatches(real.train, load_generated(folder / name, None, real), 512)
            for epoch in range(1, 50):
                list(mixer.epoch(epoch))
            print(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    saved(tmp_path)
    environment = {"AMS_CACHE": str(tmp_path), "OMP_NUM_THREADS": "1"}
    lines = subprocess.check_output([sys.executable, "-c", code, tmp_path], env=environment).splitlines()
    small, large = (int(line) for line in lines if line.isdigit())
    shutil.rmtree(tmp_path)
    assert large - small < 4000  # KiB; the labels alone would take 7,000 more, and the images 170,000
