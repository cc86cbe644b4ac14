"""TIFF files as tifffile, ImageJ and OME write them, and the scaling of deep pixels."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from panet_d2.data.channels import as_picture, select_channels
from panet_d2.data.images import count_pages, image_bands, image_header, read_image, read_pages
from panet_d2.data.intensity import to_8_bit

BANDS = np.random.default_rng(0).integers(0, 256, (24, 40, 5), np.uint8)
RGB = BANDS[..., :3]
PLANES = BANDS.transpose(2, 0, 1)
DEPTHS = {
    "uint8": lambda x: x,
    "uint16": lambda x: (x * (4095 / 255)).round().astype(np.uint16),
    "int32": lambda x: x.astype(np.int32),
    "float32": lambda x: x.astype(np.float32) / 255,
    "float64": lambda x: x / 255,
}


@pytest.fixture
def saved(tmp_path):
    def save(pixels, **options):
        tifffile.imwrite(tmp_path / "a.tif", pixels, **options)
        return tmp_path / "a.tif"

    return save


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize(
    ("pixels", "options", "expected"),
    [
        (RGB, {"photometric": "rgb", "compression": "lzw"}, RGB[..., ::-1]),
        (PLANES[:3], {"photometric": "rgb", "planarconfig": "separate"}, RGB[..., ::-1]),
        (BANDS, {"photometric": "minisblack", "planarconfig": "contig", "tile": (16, 16)}, BANDS),
        (PLANES, {"photometric": "minisblack", "planarconfig": "separate"}, BANDS),
        (PLANES[:2], {"ome": True, "metadata": {"axes": "CYX"}}, BANDS[..., :2]),
        (PLANES, {"bigtiff": True, "byteorder": ">"}, BANDS),
        (BANDS, {}, BANDS),
        (PLANES[0], {}, BANDS[..., [0, 0, 0]]),
    ],
)
def test_every_layout_and_depth_gives_the_same_pixels(depth, pixels, options, expected, saved):
    path = saved(DEPTHS[depth](pixels), **options)
    assert np.array_equal(read_image(path), expected)
    assert image_header(path) == (24, 40, 1) and image_bands(path).channels == expected.shape[2]


@pytest.mark.parametrize("kind", ["imagej", "ome"])
def test_time_and_depth_are_frames_and_channels_stay_together(kind, saved):
    stack = np.random.default_rng(1).integers(0, 256, (2, 3, 2, 24, 40), np.uint8)
    path = saved(stack, metadata={"axes": "TZCYX"}, **{kind: True})
    assert count_pages(path) == 6
    assert np.array_equal(list(read_pages(path)), stack.reshape(6, 2, 24, 40).transpose(0, 2, 3, 1))
    with pytest.raises(ValueError, match=r"a\.tif.*stack of 6 frames"):
        image_header(path)


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.png"])
def test_pages_and_animations_are_frames(name, tmp_path):
    first, *rest = map(Image.fromarray, PLANES)
    first.save(tmp_path / name, save_all=True, append_images=rest)
    assert np.array_equal([frame[..., 0] for frame in read_pages(tmp_path / name)], PLANES)


def test_unnamed_pages_are_channels_for_a_model_that_learnt_them_so(saved):
    path = saved(PLANES)
    assert image_bands(path).unnamed_pages and count_pages(path) == 5
    assert np.array_equal(list(read_pages(path, pages_are_channels=True)), [BANDS])


def test_a_pyramid_is_one_image(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(RGB, photometric="rgb", metadata=None)
        file.write(RGB[::2, ::2], photometric="rgb", subfiletype=1, metadata=None)
    assert np.array_equal(read_image(tmp_path / "a.tif"), RGB[..., ::-1])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_pillows(orientation, saved):
    path = saved(RGB, photometric="rgb", extratags=[(274, "H", 1, orientation)])
    expected = np.asarray(Image.open(path).convert("RGB"))
    assert np.array_equal(read_image(path)[..., ::-1], expected)
    assert image_header(path)[:2] == expected.shape[:2]


@pytest.mark.parametrize(
    ("mode", "options"), [("P", {}), ("1", {}), ("RGB", {"compression": "jpeg"})]
)
def test_ordinary_tiffs_are_read_as_pillow_reads_them(mode, options, tmp_path):
    Image.fromarray(RGB).convert(mode).save(tmp_path / "a.tif", **options)
    expected = np.asarray(Image.open(tmp_path / "a.tif").convert("RGB"))
    assert np.abs(read_image(tmp_path / "a.tif")[..., ::-1] - expected.astype(int)).max() <= 1


def test_an_alpha_band_is_a_channel_unless_it_only_marks_the_image(saved):
    infrared = saved(BANDS[..., :4], photometric="rgb")
    assert image_bands(infrared).channels == 4
    with pytest.raises(ValueError, match=r"4 channels, and the model takes 3.*INPUT\.CHANNELS"):
        select_channels(read_image(infrared), (), 3)
    masked = saved(np.dstack([RGB, (PLANES[3] > 9) * np.uint8(255)]), photometric="rgb")
    assert image_bands(masked).channels == 3
    assert np.array_equal(select_channels(read_image(masked), (), 3), RGB[..., ::-1])
    assert np.array_equal(as_picture(read_image(masked)), RGB[..., ::-1])


def test_channels_are_picked_by_their_number_in_the_file():
    assert np.array_equal(select_channels(BANDS, (4, 0, 1), 3), BANDS[..., [1, 0, 4]])
    assert np.array_equal(select_channels(BANDS, (3,), 3), BANDS[..., [3, 3, 3]])
    assert np.array_equal(select_channels(RGB[..., ::-1], (0, 2), 2), BANDS[..., [0, 2]])


def test_a_dim_channel_is_not_lost_beside_a_bright_one(saved):
    pixels = np.stack([PLANES[0].astype(np.uint16) * 257, PLANES[1]])
    path = saved(pixels, imagej=True, metadata={"axes": "CYX"})
    assert np.array_equal(read_image(path), BANDS[..., :2])


@pytest.mark.parametrize(
    ("pixels", "outlier"),
    [
        (DEPTHS["uint16"](PLANES[0]), 65535),
        (PLANES[0].astype(np.uint16) // 8 * 256, 65535),
        (DEPTHS["int32"](PLANES[0]), -9999),
        (DEPTHS["float32"](PLANES[0]), 1.01),
        (DEPTHS["float32"](PLANES[0]), 3e38),
        (DEPTHS["float64"](PLANES[0]), -1e300),
        (DEPTHS["float32"](PLANES[0]), np.nan),
    ],
)
def test_a_few_outlying_pixels_change_no_other(pixels, outlier):
    spoilt = pixels.copy()
    spoilt[0, :3] = outlier
    assert np.array_equal(to_8_bit(spoilt)[1:], to_8_bit(pixels)[1:])


def test_no_data_sets_no_scale(saved):
    pixels = DEPTHS["float32"](PLANES[0])
    pixels[:12] = -9999
    path = saved(pixels, extratags=[("GDAL_NODATA", "s", 0, "-9999")])
    assert np.array_equal(read_image(path)[12:, :, 0], PLANES[0, 12:])


def test_our_pixel_limit_holds_in_the_library_and_pillows_is_left_alone(tmp_path, monkeypatch):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 400)
    assert image_header(tmp_path / "a.png") == (24, 40, 1) and Image.MAX_IMAGE_PIXELS == 400


@pytest.mark.parametrize("length", [4, 9, 150, 900])
def test_a_cut_tiff_is_named(length, saved):
    path = saved(BANDS, photometric="minisblack", planarconfig="contig", compression="zlib")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"Cannot read the image .*a\.tif"):
        read_image(path)
