"""Trees of folders as people leave them."""

import unicodedata

import numpy as np
import pytest
from PIL import Image

from ams_adapters.datasets import images as image_reader
from ams_adapters.datasets import load_dataset
from ams_addon import UserError
from files import X, Y, assert_holds, write_tree


@pytest.mark.parametrize("streamed", [False, True])
def test_folders_as_desktops_leave_them(tmp_path, monkeypatch, streamed):
    monkeypatch.setattr(image_reader, "MAX_RESIDENT_BYTES", 0 if streamed else 2**30)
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
    with pytest.raises(UserError, match=r"00.png is not a readable image"):
        load_dataset(None, tmp_path).train.read()


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Training", "Testing"),
        ("train", "eval"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("pets/train", "pets/valid"),
    ],
)
def test_splits_under_their_usual_names(tmp_path, train, test):
    expected = write_tree(tmp_path / train)
    write_tree(tmp_path / test, X[:3], Y[:3])
    dataset = load_dataset(None, tmp_path)
    assert dataset.classes == ["cat", "dog", "fox"]
    assert_holds(dataset.train, *expected)
    assert_holds(dataset.test, X[:3], Y[:3])


def test_splits_under_unknown_names_get_a_message_and_an_option(tmp_path):
    for split in ("lernen", "pruefen"):
        write_tree(tmp_path / split)
    with pytest.raises(UserError, match=r"rename them train and test.*layout=classes"):
        load_dataset(None, tmp_path)
    assert load_dataset(None, tmp_path, layout="classes").classes == ["lernen", "pruefen"]


@pytest.mark.parametrize("names", [("bus", "train", "tram"), ("bus", "test tube", "train")])
def test_a_class_may_be_called_train(tmp_path, names):
    write_tree(tmp_path, names=names)
    dataset = load_dataset(None, tmp_path)
    assert dataset.classes == sorted(names) and len(dataset.train) == 24


def test_linked_folders_are_read_and_whatever_is_left_out_is_counted(tmp_path, caplog):
    root = tmp_path / "data"
    expected = write_tree(root / "train")
    for split in ("test", "val"):
        write_tree(root / split, X[:3], Y[:3])
    (root / "train/cat/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere").mkdir()
    (root / "train/cat/21.png").rename(tmp_path / "elsewhere/21.png")
    (root / "train/dog/loop").symlink_to(root)
    (root / "train/dog/photo.heic").write_bytes(b"?")
    Image.fromarray(X[0]).save(root / "train/loose.png")
    assert_holds(load_dataset(None, root).train, *expected)
    assert "skipped 4 image(s)" in caplog.text and "val/cat/*.png" in caplog.text
    assert "skipped 1 file(s) of other kinds: train/dog/*.heic" in caplog.text
    (root / "train/owl").mkdir()
    (root / "train/owl/photo.HEIC").write_bytes(b"?")
    with pytest.raises(UserError, match=r"owl holds 1 \.HEIC"):
        load_dataset(None, root)


def test_class_names_match_in_either_form_of_unicode(tmp_path):
    names = ["café", "zèbre", "éléphant"]
    expected = write_tree(tmp_path / "train", names=[unicodedata.normalize("NFD", name) for name in names])
    write_tree(tmp_path / "test", X[:3], Y[:3], names)
    dataset = load_dataset(None, tmp_path)
    assert dataset.classes == names
    assert_holds(dataset.train, *expected)
    assert_holds(dataset.test, X[:3], Y[:3])


def test_the_test_split_of_plain_folders_is_stratified_and_outlasts_renaming_and_resizing(tmp_path):
    write_tree(tmp_path)
    first = load_dataset(None, tmp_path).with_test_split(0.25)
    assert np.bincount(first.test.all_labels()).tolist() == [2, 2, 2] and len(first.train) == 18
    for number, file in enumerate(sorted(tmp_path.glob("*/*.png"))):
        file.rename(file.with_name(f"renamed-{99 - number}.png"))
    second = load_dataset(None, tmp_path, image_size=6).with_test_split(0.25)
    assert set(second.test.ids()[:, -1]) == set(first.test.ids()[:, -1])
