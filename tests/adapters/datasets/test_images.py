"""Image files of every kind."""

import numpy as np
import pytest
import torch
from PIL import Image, features

from ams_adapters.datasets import load_dataset
from ams_addon import UserError
from files import GREY


def test_every_kind_of_image_looks_as_it_does_in_a_viewer(tmp_path):
    grey, sideways = Image.fromarray(GREY[0]), Image.Exif()
    sideways[0x0112] = 6
    for mode in ("L", "LA", "P", "RGB", "RGBA"):
        grey.convert(mode).save(tmp_path / f"{mode}.png")
    Image.fromarray(GREY[0].astype(np.uint16) * 257).save(tmp_path / "deep.png")
    grey.rotate(90).save(tmp_path / "turned.png", exif=sideways)
    Image.new("RGBA", (20, 13), (9, 9, 9, 0)).save(tmp_path / "z-clear.png")
    images = load_dataset(None, tmp_path).train.read()[0]
    assert images.shape == (8, 3, 8, 8) and (images[:7] == torch.tensor(GREY[0])).all() and (images[7] == 255).all()


def write_deep(folder, values):
    for number, image in enumerate(values):
        Image.fromarray(image).save(folder / f"{number:02}.tiff")


@pytest.mark.parametrize("values", [(GREY / 255).astype("f4"), GREY.astype("u2") * 257], ids=["floats", "16 bits"])
def test_deep_images_whose_range_is_plain(tmp_path, values):
    write_deep(tmp_path, values)
    assert np.array_equal(load_dataset(None, tmp_path).train.read()[0][:, 0], GREY)


@pytest.mark.parametrize(
    ("kind", "black", "white"),
    [("u2", 0, 4095), ("u2", 0, 255), ("i4", 0, 65535), ("i4", -1024, 3071), ("f4", 0, 255), ("f4", -1, 1)],
)
def test_other_deep_images_need_their_range(tmp_path, kind, black, white):
    values = black + GREY / 255 * (white - black)
    write_deep(tmp_path, (values if kind == "f4" else values.round()).astype(kind))
    with pytest.raises(UserError, match="pixel_range"):
        load_dataset(None, tmp_path)
    assert np.array_equal(load_dataset(None, tmp_path, pixel_range=(black, white)).train.read()[0][:, 0], GREY)


@pytest.mark.skipif(not features.check("avif"), reason="this Pillow has no AVIF")
def test_avif_is_read_and_lost_frames_are_counted(tmp_path, caplog):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    first.save(tmp_path / "a.avif")
    first.save(tmp_path / "b.tiff", save_all=True, append_images=[second])
    images, _ = load_dataset(None, tmp_path).train.read()
    assert len(images) == 2 and images[:, 0].min() > 240 and "1 image(s), such as" in caplog.text
