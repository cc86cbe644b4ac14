import cv2
import numpy as np
import pytest
from helpers import edit_coco
from PIL import Image

from panet_d2 import read_dataset
from panet_d2.data import images
from panet_d2.data.images import read_record_image

GREY = np.arange(240, dtype=np.uint8).reshape(12, 20)
COLOUR = np.stack([GREY, GREY[::-1], GREY // 2], 2)


@pytest.mark.parametrize(
    ("mode", "name"),
    [("L", "a.png"), ("LA", "a.png"), ("P", "a.png"), ("RGBA", "a.png"), ("CMYK", "a.tif")],
)
def test_modes(mode, name, tmp_path):
    Image.fromarray(GREY).convert(mode).save(tmp_path / name)
    assert (images.read_image(tmp_path / name) == GREY[..., None]).all()


@pytest.mark.parametrize(
    ("name", "pixels", "expected"),
    [
        ("a.png", GREY.astype(np.uint16) * 257, GREY),
        ("a.png", GREY.astype(np.uint16) // 8 * 257, GREY // 8),
        ("a.tif", (GREY * (4095 / 255)).round().astype(np.uint16), GREY),
        ("a.png", (COLOUR * (4095 / 255)).round().astype(np.uint16), COLOUR),
        ("a.tif", COLOUR.astype(np.uint16) * 256, COLOUR),
        ("a.tif", GREY.astype(np.float32) / 255, GREY),
        ("a.tif", GREY.astype(np.float32), GREY),
    ],
)
def test_deep_images_keep_their_brightness(name, pixels, expected, tmp_path):
    cv2.imwrite(tmp_path / name, pixels)
    assert (images.read_image(tmp_path / name) == np.atleast_3d(expected)).all()


def resave(path, orientation, turn):
    exif = Image.Exif()
    exif[274] = orientation
    pixels = np.rot90(np.asarray(Image.open(path)), turn)
    Image.fromarray(pixels).save(path, "PNG", exif=exif)


@pytest.mark.parametrize(
    ("orientation", "turn", "finding"), [(6, 1, None), (6, 0, "was ignored"), (3, 2, "was applied")]
)
def test_exif_follows_the_labels(orientation, turn, finding, data):
    upright = images.read_image(data / "0001.jpg")
    resave(data / "0001.jpg", orientation, turn)
    dataset = read_dataset(data).require_usable()
    assert (read_record_image(dataset.records[0]) == upright).all()
    assert [finding in str(f) and "0001.jpg" in str(f) for f in dataset.findings] == [True] * bool(
        finding
    )


def test_oversized_and_damaged_images_are_named(data, monkeypatch):
    (data / "0002.jpg").write_bytes((data / "0002.jpg").read_bytes()[:900])
    with pytest.raises(ValueError, match=r"0002\.jpg"):
        images.read_image(data / "0002.jpg")
    monkeypatch.setattr(images, "MAX_PIXELS", 100)
    with pytest.raises(ValueError, match="over 100 pixels"):
        read_dataset(edit_coco(data, dict)).require_usable()
