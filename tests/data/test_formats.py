"""One random dataset, written in every format, reads back the same."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT
from scenes import WRITERS, random_scenes, rle_of, save, write_yolo

from panet_d2 import read_dataset
from panet_d2.evaluation.scoring import score
from panet_d2.inference.overlay import labels_as_detections
from panet_d2.masks.rle import to_rle


def perfect_score(dataset, task):
    """A COCO file is scored against its own boxes, which need not be tight."""
    stated = [
        {
            **r,
            "annotations": [
                a | {"bbox": a.get("stated_bbox", a["bbox"])} for a in r["annotations"]
            ],
        }
        for r in dataset.records
    ]
    return score(dataset, [labels_as_detections(r) for r in stated], [task])[task]["AP"]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("write", WRITERS)
def test_reads_back_the_same(write, seed, tmp_path):
    scenes = random_scenes(seed)
    source = write(tmp_path / "données", scenes)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    dataset = read_dataset(source).require_usable()
    for record, (stem, height, width, objects) in zip(dataset.records, scenes, strict=True):
        assert Path(record["file_name"]).name.startswith(stem)
        assert (record["height"], record["width"]) == (height, width)
        read = [
            (dataset.classes[a["category_id"]], to_rle(a["segmentation"], height, width)["counts"])
            for a in record["annotations"]
        ]
        written = [
            (n if dataset.named else "object", rle_of(p, height, width)["counts"])
            for n, p in objects
        ]
        assert sorted(read) == sorted(written)
    assert perfect_score(dataset, "segm") == perfect_score(dataset, "bbox") == 100
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_labelme_groups_shapes_and_ignored_regions(tmp_path):
    def square(label, x, **extra):
        return {
            "label": label,
            "shape_type": "rectangle",
            "points": [[x + 10, 10], [x, 0]],
            **extra,
        }

    shapes = [
        square("a", 0, group_id=0),
        square("a", 20, group_id=0),
        square("a", 40),
        square("__ignore__", 60),
    ]
    shapes += [{"label": "b", "shape_type": "circle", "points": [[30, 30], [35, 30]]}]
    shapes += [{"label": "c", "shape_type": "point", "points": [[1, 1]]}]
    save(tmp_path / "x.png", np.zeros((40, 80), np.uint8))
    save(tmp_path / "x.json", {"shapes": shapes})
    dataset = read_dataset(tmp_path)
    assert dataset.classes == ["a", "b"]
    assert [a["bbox"] for a in dataset.objects()] == [
        [0, 0, 30, 10],
        [40, 0, 50, 10],
        [25, 25, 35, 35],
    ]
    in_ignored = {"class_index": 0, "score": 2.0, "bbox": [61, 1, 8, 8]}
    assert (
        score(dataset, [[in_ignored, *labels_as_detections(dataset.records[0])]], ["bbox"])["bbox"][
            "AP"
        ]
        == 100
    )


def test_binary_masks_are_split_into_objects(tmp_path):
    mask = np.zeros((20, 20), np.uint8)
    mask[2:5, 2:5] = mask[10:15, 10:15] = 255
    save(tmp_path / "pictures/a.png", mask)
    save(tmp_path / "maps/a.png", mask)
    assert len(read_dataset(tmp_path / "pictures", tmp_path / "maps").objects()) == 2
    save(tmp_path / "pictures/b.png", mask)
    with pytest.raises(ValueError, match=r"no label map.*b\.png"):
        read_dataset(tmp_path / "pictures", tmp_path / "maps").require_usable()


def test_yolo_faults_name_the_line(tmp_path):
    root = write_yolo(tmp_path, random_scenes(0))
    save(root / "train/labels/scène 1.txt", "24 0.5 0.5 0.2 0.2\n7 0.5 0.5 0.2 0.2\n24 30 30 10 10")
    with pytest.raises(ValueError, match=r"1.txt, line 2 \(class 7.*line 3 \(coordinates"):
        read_dataset(root / "train").require_usable()


def test_a_folder_with_both_splits(shapes, tmp_path):
    for name in ("train", "valid", "test"):
        shutil.copytree(shapes, tmp_path / name)
    dataset = read_dataset(tmp_path)
    assert len(dataset.records) == 8
    assert {Path(r["file_name"]).parent.name for r in dataset.part("val").records} == {"valid"}


EXPORTS = ROOT.parent / "shared/data/exports"


@pytest.mark.skipif(not EXPORTS.is_dir(), reason="real exports are not part of the repository")
@pytest.mark.parametrize(
    ("name", "images", "instances"),
    [
        ("roboflow", 4, 144),
        ("roboflow_boxes_only", 3, 3),
        ("labelme2coco", 4, 39),
        ("via", 4, 4),
        ("cvat_rle_json_only", 40, 75),
        ("labelme", 3, 12),
        ("yolo_sparse_ids", 8, 56),
        ("voc", 2, 3),
        ("cityscapes", 1, 7),
    ],
)
def test_real_exports(name, images, instances, panet):
    done = panet("check", EXPORTS / name, "--json")
    report = json.loads(done.out)
    assert (report["images"], report["instances"]) == (images, instances)
    assert done.status == (2 if name.startswith("cvat") else 0)
    assert len(set(report["classes"])) == len(report["classes"])
    assert perfect_score(read_dataset(EXPORTS / name), "bbox") == 100
