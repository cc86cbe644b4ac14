import struct
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from scenes import finding, noise, save

from panet_d2 import read_dataset
from panet_d2.data import pairing
from panet_d2.data.dataset import annotation_area
from panet_d2.data.label_files import read_label_map

NINE = np.zeros((96, 96), np.uint8)
for _number in range(9):
    cv2.circle(NINE, (16 + _number % 3 * 32, 16 + _number // 3 * 32), 9, [_number + 1], -1)
WHITE = (NINE > 0).astype(np.uint8) * 255


def changed(labels, place, value):
    labels = labels.copy()
    labels[place] = value
    return labels


def read_maps(root, maps, suffix="png"):
    for number, labels in enumerate(maps):
        save(root / f"images/{number}.png", noise(number, *labels.shape[:2]))
        save(root / f"masks/{number}.{suffix}", labels)
    return read_dataset(root).require_usable()


def counts(dataset):
    return [len(record["annotations"]) for record in dataset.records]


FLAWED = {
    "a stray pixel": changed(WHITE, (16, 16), 254),
    "a stray patch": changed(WHITE, np.s_[13:19, 13:19], 254),
    "a speck in the background": changed(WHITE, (0, 5), 1),
    "soft edges": cv2.GaussianBlur(WHITE, (0, 0), 1.5),
    "very soft edges": cv2.GaussianBlur(WHITE, (0, 0), 4),
    "one grey ring": np.maximum(WHITE, cv2.dilate(WHITE, np.ones((3, 3))) // 2),
    "inverted": 255 - WHITE,
    "inverted and soft": 255 - cv2.GaussianBlur(WHITE, (0, 0), 1),
    "soft, in 16 bits": cv2.GaussianBlur(WHITE.astype(np.uint16) * 257, (0, 0), 1),
    "a stray 2 among ones": changed(WHITE // 255, (16, 16), 2),
    "ones and twos": WHITE // 255 + 1,
}


@pytest.mark.parametrize("everywhere", [False, True])
@pytest.mark.parametrize("flaw", FLAWED)
def test_a_flawed_binary_mask_gives_its_objects(flaw, everywhere, tmp_path):
    dataset = read_maps(tmp_path, [FLAWED[flaw] if everywhere else WHITE] * 3 + [FLAWED[flaw]])
    assert counts(dataset) == [9] * 4
    assert all(180 < annotation_area(a) < 350 for a in dataset.objects())
    assert len(dataset.findings) >= 2


def test_masks_saved_as_jpeg(tmp_path):
    assert counts(read_maps(tmp_path, [WHITE] * 2, "jpg")) == [9, 9]


@pytest.mark.parametrize(
    "labels",
    [
        NINE,
        NINE * 28 + 3 * (NINE > 0).astype(np.uint8),  # spread up to 255
        np.where(NINE > 0, 256 - NINE.astype(int), 0).astype(np.uint8),
        np.where(NINE > 0, 1000 + NINE.astype(int), 0).astype(np.uint16),
        np.where(NINE[..., None] > 0, NINE[..., None] * [20, 3, 9], 255).astype(np.uint8),
    ],
)
def test_maps_of_objects_are_not_taken_for_masks(labels, tmp_path):
    touching = np.ascontiguousarray(labels[np.arange(96) % 32 // 8 % 3 > 0])
    assert counts(read_maps(tmp_path, [labels, touching])) == [9, 9]


def test_one_object_in_pieces_stays_one_among_maps_of_objects(tmp_path):
    assert counts(read_maps(tmp_path, [NINE, NINE, WHITE // 255, WHITE])) == [9, 9, 1, 9]


def test_an_object_that_fills_its_image_is_not_inverted(tmp_path):
    dataset = read_maps(tmp_path, [WHITE, WHITE, changed(WHITE | 255, np.s_[40:50, 40:50], 0)])
    assert annotation_area(dataset.objects()[-1]) == 96 * 96 - 100


def test_a_photograph_is_no_label_map(tmp_path):
    with pytest.raises(ValueError, match="photograph"):
        read_maps(tmp_path, [noise(0, 96, 96)])


@pytest.mark.parametrize("kind", ["int64", "uint64", "int32", "uint32", "float64", "int8", ">u2"])
def test_tiff_maps_of_any_type(kind, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", NINE.astype(kind)[None], compression="zstd")
    assert (read_label_map(tmp_path / "a.tif") == NINE).all()


def test_a_stack_is_no_label_map(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([NINE] * 5))
    with pytest.raises(ValueError, match="several pages"):
        read_label_map(tmp_path / "a.tif")


def test_deep_and_transparent_maps(tmp_path):
    cv2.imwrite(tmp_path / "deep.png", np.dstack([NINE.astype(np.uint16)] * 3))
    planes = np.stack([NINE.astype(np.uint16)] * 3)
    tifffile.imwrite(tmp_path / "planar.tif", planes, photometric="rgb", planarconfig="separate")
    Image.fromarray(np.dstack([NINE * 0] * 3 + [NINE])).save(tmp_path / "alpha.png")
    for name in ("deep.png", "planar.tif", "alpha.png"):
        assert (read_label_map(tmp_path / name) == NINE).all(), name


def test_a_map_that_claims_a_huge_size_is_refused(tmp_path):
    save(tmp_path / "a.png", NINE)
    content = (tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 10**5, 10**5) + content[24:29]
    (tmp_path / "a.png").write_bytes(
        content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
    )
    with pytest.raises(ValueError, match="is over"):
        read_label_map(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("image", "labels"),
    [
        ("{}_img.tif", "{}_masks.tif"),
        ("{}.tif", "{}_cp_masks.png"),
        ("{}_img.tif", "{}_img_cp_masks.png"),
        ("Images/é{}.JPG", "Masks/E\u0301{}.png"),
        ("images/img_{}.png", "masks/mask_{}.png"),
        ("images/{}.jpg", "masks/{}.jpg.png"),
        ("images/p{}/slice.png", "masks/p{}/slice.png"),
        ("p{}/images/a.png", "p{}/masks/a.png"),
        ("p{}/image.png", "p{}/mask.png"),
    ],
)
def test_each_image_gets_its_own_map(image, labels, tmp_path):
    for number in (1, 2, 3):
        save(tmp_path / image.format(number), noise(number, 96, 96))
        save(tmp_path / labels.format(number), NINE * (number >= NINE))
    save(tmp_path / "1_flows.tif", NINE)
    dataset = read_dataset(tmp_path).require_usable()
    assert counts(dataset) == [1, 2, 3]
    assert finding(dataset, "no labels belong to").files_left_out == 1


def test_a_map_is_not_given_to_its_namesake_in_another_folder(tmp_path):
    for image, labels in (("p1", "p1"), ("p2", "p3")):
        save(tmp_path / f"images/{image}/slice.png", NINE)
        save(tmp_path / f"masks/{labels}/slice.png", NINE)
    with pytest.raises(ValueError, match=r"(?s)no label map: \S*p2/.*missing: \S*p3/"):
        read_dataset(tmp_path).require_usable()


def test_one_folder_of_maps_serves_both_splits(tmp_path):
    for split, count in (("train", 1), ("val", 2)):
        save(tmp_path / f"{split}/photos/a.png", NINE)
        save(tmp_path / f"truth/{split}/a.png", NINE * (count >= NINE))
    dataset = read_dataset(tmp_path / "val", tmp_path / "truth").require_usable()
    assert counts(dataset) == [2] and finding(dataset, "of other images").files_left_out == 1


def test_pairing_takes_linear_time(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(
        pairing, "_place", lambda f, real=pairing._place: calls.append(f) or real(f)
    )
    images, maps = ([tmp_path / f"{k}/p{n}/slice.png" for n in range(2000)] for k in "ab")
    assert pairing.pair_by_name(images, maps) == {a: [b] for a, b in zip(images, maps, strict=True)}
    assert len(calls) == 4000
