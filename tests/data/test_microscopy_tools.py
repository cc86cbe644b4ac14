"""ImageJ's ROIs, Cellpose's files, and names for the classes that they and label maps lack."""

import os
from pathlib import PureWindowsPath

import cv2
import numpy as np
import pycocotools.mask as mask_util
import pytest
from roifile import ROI_TYPE, ImagejRoi, roiwrite
from scenes import finding, noise, save

from panet_d2 import read_dataset
from panet_d2.masks.rle import to_rle


def cells():
    labels = np.zeros((40, 40), np.uint16)
    cv2.circle(labels, (28, 25), 8, 2, -1)
    cv2.circle(labels, (10, 10), 6, 1, -1)
    return labels


def masks_of(source, **options):
    objects = read_dataset(source, **options).require_usable().objects()
    return [mask_util.decode(to_rle(a["segmentation"], 40, 40)) for a in objects]


def roi(kind, name, **fields):
    return ImagejRoi(roitype=kind, name=name, left=4, top=6, right=24, bottom=16, **fields)


def test_imagej_shapes(tmp_path):
    save(tmp_path / "a.tif", noise(0))
    corners = np.array([[0, 0], [20, 0], [20, 10], [0, 10]])
    # ImageJ's composite is a path of steps: 0 moves, 1 draws a line and 4 closes.
    path = [0, 0, 0, 1, 9, 0, 1, 9, 9, 1, 0, 9, 4, 0, 3, 3, 1, 6, 3, 1, 6, 6, 1, 3, 6, 4]
    rois = [
        roi(ROI_TYPE.TRACED, "1", integer_coordinates=corners, n_coordinates=4),
        roi(ROI_TYPE.RECT, "2"),
        roi(ROI_TYPE.OVAL, "3"),
        roi(ROI_TYPE.RECT, "4", multi_coordinates=np.float32(path), shape_roi_size=len(path)),
        roi(ROI_TYPE.LINE, "5"),
    ]
    roiwrite(tmp_path / "RoiSet.zip", rois)
    for source in (tmp_path, tmp_path / "RoiSet.zip"):
        assert [int(m.sum()) for m in masks_of(source)] == [200, 200, pytest.approx(157, abs=4), 72]
    assert finding(read_dataset(tmp_path), "lines were left out").objects_left_out == 1
    save(tmp_path / "b.tif", noise(1))
    assert finding(read_dataset(tmp_path), "several images").severity == "fault"


def test_the_rois_that_cellpose_writes_keep_their_edge_pixels(tmp_path):
    save(tmp_path / "a.tif", noise(0))
    masks = [(cells() == value).astype(np.uint8) for value in (1, 2)]
    chains = [cv2.findContours(m, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0][0] for m in masks]
    roiwrite(tmp_path / "a_rois.zip", [ImagejRoi.frompoints(chain[:, 0]) for chain in chains])
    assert np.array_equal(masks_of(tmp_path), masks)


def test_imagej_classes_and_faults(tmp_path):
    save(tmp_path / "a.tif", noise(0))
    rois = [roi(ROI_TYPE.RECT, "Nucleus-1"), roi(ROI_TYPE.OVAL, "0011-0014", group=1)]
    roiwrite(tmp_path / "a.zip", rois)
    save(tmp_path / "classes.txt", "cell\nnucleus")
    dataset = read_dataset(tmp_path)
    assert [dataset.classes[a["category_id"]] for a in dataset.objects()] == ["nucleus", "cell"]
    roiwrite(
        tmp_path / "a.zip", [roi(ROI_TYPE.RECT, "cell", z_position=2), roi(ROI_TYPE.RECT, "x")]
    )
    with pytest.raises(ValueError, match=r"nor its group.*several slices"):
        read_dataset(tmp_path).require_usable()


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_cellpose_is_read_without_running_its_pickle(tmp_path):
    save(tmp_path / "a.tif", noise(0))
    content = {"masks": np.asfortranarray(cells()), "flows": [np.zeros((2, 40, 40)), []]}
    content |= {"filename": PureWindowsPath("C:/a.tif"), "diameter": np.float64(9)}
    np.save(tmp_path / "a_seg.npy", content | {"model_path": RunsCode(tmp_path / "ran")})
    for source in (tmp_path, tmp_path / "a_seg.npy"):
        assert np.array_equal(masks_of(source), [cells() == 1, cells() == 2])
    assert not (tmp_path / "ran").exists() and not read_dataset(tmp_path).named
    save(tmp_path / "classes.txt", "yeast\n")
    assert read_dataset(tmp_path).classes == ["yeast"] and not read_dataset(tmp_path).findings


class Pointers:
    """numpy itself would take these bytes for the address of an object."""

    def __reduce__(self):
        return np.ndarray, ((1,), np.dtype(object), b"AAAAAAAA")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"masks": np.stack([cells()] * 3)}, "40×40×3, but"),
        ({"masks": Pointers()}, "not an array"),
        ({"outlines": cells()}, "'masks' is missing"),
        (None, "damaged"),
    ],
)
def test_bad_cellpose_files_are_named(content, cause, tmp_path):
    save(tmp_path / "a.tif", noise(0))
    np.save(path := tmp_path / "a_seg.npy", content or {"masks": cells()})
    path.write_bytes(path.read_bytes()[: None if content else 400])
    with pytest.raises(ValueError, match=rf"a_seg\.npy .*{cause}"):
        read_dataset(tmp_path).require_usable()


def test_one_name_for_the_objects_of_label_maps(tmp_path):
    save(tmp_path / "images/a.png", noise(0)), save(tmp_path / "masks/a.png", cells())
    save(tmp_path / "classes.txt", "nucleus\n")
    for dataset in (read_dataset(tmp_path), read_dataset(tmp_path / "images", tmp_path / "masks")):
        assert (dataset.classes, dataset.named, dataset.semantic) == (["nucleus"], True, False)
        assert len(dataset.objects()) == 2 and not dataset.findings


def test_a_folder_of_label_maps_for_each_class(tmp_path):
    for name in ("images/a", "images/b", "images/c"):
        save(tmp_path / f"{name}.png", noise(0))
    for name in ("Cell/a", "Cell/b", "nucleus/a"):
        save(tmp_path / f"masks/{name}.png", cells())
    save(tmp_path / "classes.txt", "nucleus\ncell\n")
    assert "c.png" in finding(read_dataset(tmp_path), "no label map").examples[0]
    dataset = read_dataset(tmp_path, skip_bad_images=True).require_usable()
    classes = [[a["category_id"] for a in record["annotations"]] for record in dataset.records]
    assert dataset.classes == ["nucleus", "cell"] and classes == [[0, 0, 1, 1], [1, 1]]
    assert sum(f.files_left_out for f in dataset.findings) == 1
