"""`.npz` files as people save them."""

import io
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ams_adapters.datasets import load_dataset
from ams_addon import UserError
from files import GREY, X, Y, assert_holds, saved


@pytest.mark.parametrize(
    "variant",
    [
        {"x": X.transpose(0, 3, 1, 2)},
        {"x": np.asfortranarray(X)},
        *({"x": (X / 255).astype(kind)} for kind in ("f2", "f4", ">f8")),
        *({"x": X.astype(kind)} for kind in ("f4", "i8")),
        *({"y": Y.astype(kind)} for kind in ("u1", ">i2", "u8", "f4")),
        {"y": Y[:, None]},
        {"y": Y.astype(str)},
        {"y": Y + 1},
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
        ({"y": Y * 10**9}, "not a class"),
        ({"y": Y[:20]}, "24 images and 20 labels"),
        ({"y": Y.astype(object)}, "data.npz"),
    ],
)
def test_bad_arrays_are_named(tmp_path, variant, message):
    with pytest.raises(UserError, match=message):
        load_dataset(None, saved(tmp_path, **variant))


@given(st.integers(0, 10**4), st.binary(min_size=1, max_size=4), st.booleans())
def test_a_damaged_archive_gives_the_same_data_or_a_message(tmp_path_factory, position, noise, cut):
    path = saved(tmp_path_factory.getbasetemp(), save=np.savez_compressed)
    content = path.read_bytes()
    position %= len(content)
    path.write_bytes(content[:position] + (b"" if cut else noise + content[position + len(noise) :]))
    try:
        dataset = load_dataset(None, path)
    except UserError as error:
        assert "data.npz" in str(error)
    else:
        assert_holds(dataset.training_set())


def test_an_array_that_claims_to_be_huge_is_refused_unread(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": (10**12, 32, 32, 3)})
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("x_train.npy", header.getvalue())
    with pytest.raises(UserError, match=r"huge.npz"):
        load_dataset(None, tmp_path / "huge.npz")


@pytest.mark.parametrize(
    "keys",
    [
        ("X_train", "Y_train", "X_test", "y_test"),
        ("train_images", "train_labels", "test_images", "test_labels"),
        ("trainX", "trainY", "valX", "valY"),
    ],
)
def test_the_usual_names_are_read_and_other_arrays_are_counted(tmp_path, keys, caplog):
    np.savez(tmp_path / "d.npz", **dict(zip(keys, (X, Y, X[:6], Y[:6]), strict=True)), x_extra=X)
    dataset = load_dataset(None, tmp_path / "d.npz")
    assert_holds(dataset.train)
    assert_holds(dataset.test, X[:6], Y[:6])
    assert "1 array(s) are not used: x_extra" in caplog.text


@pytest.mark.parametrize(
    ("labels", "names", "classes"),
    [(Y + 1, {}, ["1", "2", "3"]), (Y + 1, {"classes": list("abc")}, list("abc")), (5 * Y, {}, ["0", "5", "10"])],
)
def test_labels_make_no_phantom_class(tmp_path, labels, names, classes):
    np.savez(tmp_path / "d.npz", x_train=X, y_train=labels, **names)
    dataset = load_dataset(None, tmp_path / "d.npz")
    assert dataset.classes == classes
    assert_holds(dataset.train)


def test_twelve_bit_arrays_need_their_range(tmp_path):
    path = saved(tmp_path, (X / 255 * 4095).round().astype(np.uint16))
    with pytest.raises(UserError, match="pixel_range"):
        load_dataset(None, path)
    images, _ = load_dataset(None, path, pixel_range=(0, 4095)).train.read()
    np.testing.assert_allclose(images.permute(0, 2, 3, 1), X / 255, atol=1 / 4095)
