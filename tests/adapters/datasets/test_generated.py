"""Generated images."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from ams_adapters.datasets import load_dataset, load_generated
from ams_addon import UserError
from files import X, Y, assert_holds, saved, write_tree


def test_generated_files_as_they_are_downloaded(tmp_path):
    real = load_dataset(None, saved(tmp_path))
    np.savez_compressed(tmp_path / "1m.npz", image=X, label=Y.astype(np.uint8))
    X.tofile(tmp_path / "sorted_images.bin")
    np.save(tmp_path / "sorted_labels.npy", Y)
    for name in ("1m.npz", "1m.npz", "sorted_images.bin"):
        pool = load_generated(tmp_path / name, real)
        assert isinstance(pool.images, np.memmap)
        assert_holds(pool)
    expected = write_tree(tmp_path / "tree", names="012")
    assert_holds(load_generated(tmp_path / "tree", real), *expected)
    Image.new("RGB", (9, 8)).save(tmp_path / "tree" / "2" / "odd.png")
    with pytest.raises(UserError, match=r"odd\.png is 9×8"):
        load_generated(tmp_path / "tree", real)


def test_an_uncompressed_file_is_mapped_where_it_is_and_its_damage_is_found(tmp_path):
    real, path = load_dataset(None, saved(tmp_path)), tmp_path / "1m.npz"
    np.savez(path, image=X, label=Y)
    pool = load_generated(path, real)
    assert_holds(pool)
    assert pool.images.filename == path
    content = bytearray(path.read_bytes())
    content[500] ^= 1
    (tmp_path / "damaged.npz").write_bytes(content)
    with pytest.raises(UserError, match=r"damaged\.npz"):
        load_generated(tmp_path / "damaged.npz", real)


def test_a_set_in_parts_is_the_whole_set(tmp_path, caplog):
    real, folder = load_dataset(None, saved(tmp_path)), tmp_path / "parts"
    folder.mkdir()
    paths = [folder / f"50m_part{number}.npz" for number in (1, 2, 10)]
    shares = np.array_split(np.arange(len(X)), 3)
    for path, rows, save in zip(paths, shares, (np.savez, np.savez_compressed, np.savez), strict=True):
        save(path, image=X[rows], label=Y[rows])
    np.savez(tmp_path / "whole.npz", image=X, label=Y)
    for given in (paths, folder, folder / "50m_part*.npz"):
        pool = load_generated(given, real)
        assert_holds(pool)
        assert np.array_equal(pool.ids(), load_generated(tmp_path / "whole.npz", real).ids())
    load_generated(paths[0], real)
    assert "one of 3 parts" in caplog.text
    for given, message in [([*paths, paths[0]], "twice"), (folder / "20m_part*.npz", "no generated images")]:
        with pytest.raises(UserError, match=message):
            load_generated(given, real)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"image": X, "label": Y + 1}, r"other classes \(3\)"),
        ({"image": X[:, :6], "label": Y}, "shaped"),
        ({"x": X}, "'image'"),
    ],
)
def test_generated_files_that_do_not_fit_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(UserError, match=message):
        load_generated(tmp_path / "bad.npz", load_dataset(None, saved(tmp_path)))


def test_the_disk_is_checked_for_room_before_unpacking(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "big.npz", image=X[::-1], label=Y)
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=100))
    with pytest.raises(OSError, match="AMS_CACHE"):
        load_generated(tmp_path / "big.npz", load_dataset(None, saved(tmp_path)))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_anonymous_memory_is_flat_in_the_size_of_a_generated_file(tmp_path):
    for count in (100_000, 1_000_000):
        np.savez(tmp_path / f"{count}.npz", image=np.zeros((count, 8, 8, 3), np.uint8), label=np.arange(count) % 3)
    code = """if True:
        import re, sys, pathlib
        from ams_addon.training import MixedBatches
        from ams_adapters.datasets import load_dataset
        from ams_adapters.datasets import load_generated
        folder = pathlib.Path(sys.argv[1])
        real = load_dataset(None, folder / "data.npz")
        for name in ("100000.npz", "1000000.npz"):
            mixer = MixedBatches(real.train, load_generated(folder / name, real), 512)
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


def test_generated_classes_are_matched_by_name_and_none_may_be_missing(tmp_path):
    write_tree(tmp_path / "real" / "train", names="123")
    real = load_dataset(None, tmp_path / "real")
    expected = write_tree(tmp_path / "same", names=["01", "02", "03"])
    assert_holds(load_generated(tmp_path / "same", real), *expected)
    np.savez(tmp_path / "same.npz", image=X, label=Y + 1)
    assert_holds(load_generated(tmp_path / "same.npz", real))
    write_tree(tmp_path / "shifted", names="012")
    with pytest.raises(UserError, match=r"other classes \(0\)"):
        load_generated(tmp_path / "shifted", real)
    np.savez(tmp_path / "lacking.npz", image=X, label=Y.clip(max=1) + 1)
    with pytest.raises(UserError, match=r"no image of 1 of the real classes \(3\)"):
        load_generated(tmp_path / "lacking.npz", real)
