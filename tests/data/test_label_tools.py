"""What particular tools and benchmarks write."""

import base64
import json

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances, register_coco_panoptic
from helpers import edit_coco
from scenes import finding, noise, random_scenes, save, write_cityscapes, write_voc

from panet_d2 import read_dataset
from panet_d2.data.dataset import annotation_area
from panet_d2.data.identity import image_digest, labels_digest
from panet_d2.data.semantic import as_task, label_map

SQUARE = [10, 10, 50, 10, 50, 50, 10, 50]


def coco(root, *annotations, names=("a",)):
    save(root / "a.png", noise(0, 100, 200))
    content = {
        "images": [{"id": 1, "file_name": "a.png", "height": 100, "width": 200}],
        "categories": [{"id": i, "name": name} for i, name in enumerate(names, start=1)],
        "annotations": [{"id": 77, "image_id": 1, "category_id": 1, **a} for a in annotations],
    }
    (root / "annotations.json").write_text(json.dumps(content))
    return root


def test_a_loose_box_and_its_area_are_kept_for_scoring(tmp_path):
    coco(tmp_path, {"segmentation": [SQUARE], "bbox": [7, 7, 46, 46], "area": 2000})
    register_coco_instances("loose", {}, str(tmp_path / "annotations.json"), str(tmp_path))
    for source in (tmp_path, "loose"):
        dataset = read_dataset(source)
        (kept,) = dataset.objects()
        assert (kept["bbox"], kept["stated_bbox"]) == ([10, 10, 50, 50], [7, 7, 53, 53])
        assert kept["area"] == 2000 and not dataset.findings
        assert (dataset.classes, dataset.class_ids) == (read_dataset(tmp_path).classes, [1])


@pytest.mark.parametrize(
    ("bbox", "area"),
    [
        (None, None),
        ([0, 0, 0, 0], 0),
        ([0.05, 0.1, 0.2, 0.4], 0.08),
        ([10, 10, 50, 50], 20000),
        ([30, 30, 40, 40], -1),
        ([10, 10, float("inf"), 40], float("nan")),
    ],
)
def test_boxes_and_areas_that_are_plainly_wrong_are_derived(bbox, area, tmp_path):
    dataset = read_dataset(coco(tmp_path, {"segmentation": [SQUARE], "bbox": bbox, "area": area}))
    assert not {"stated_bbox", "area"} & set(dataset.require_usable().objects()[0])
    assert finding(dataset, "Boxes that are missing") and finding(dataset, "Areas that are")


def test_runs_that_stop_short_need_their_box_to_confirm_them(tmp_path):
    def rle(*counts):
        return {"segmentation": {"size": [100, 200], "counts": counts}, "bbox": [10, 10, 2, 30]}

    with pytest.raises(ValueError, match=r"annotation 77 .*sum to 2,180.* 20,000"):
        read_dataset(coco(tmp_path, rle(1010, 30, 1110, 30))).require_usable()
    (kept,) = read_dataset(coco(tmp_path, rle(1010, 30, 70, 30))).require_usable().objects()
    assert annotation_area(kept) == 60


@pytest.mark.parametrize(
    ("crowds", "objects", "words"), [(27, 30, "read as ordinary"), (12, 18, "Many objects are")]
)
def test_many_crowd_flags_are_reported(crowds, objects, words, tmp_path):
    flags = [{"segmentation": [SQUARE], "iscrowd": int(n < crowds)} for n in range(30)]
    dataset = read_dataset(coco(tmp_path, *flags))
    assert len(dataset.objects()) == objects and finding(dataset, words)


def test_a_null_name_is_no_class(tmp_path):
    coco(tmp_path / "coco", {"segmentation": [SQUARE]}, names=[None])
    for source in (tmp_path / "coco", labelme(tmp_path / "labelme", box(None, 0, 9))):
        dataset = read_dataset(source)
        assert dataset.classes == [] and "name is empty" in str(finding(dataset, "Malformed"))


def test_lvis(tmp_path):
    """As LVIS v1 is: no file_name, and validation images from both of COCO's folders."""
    images = []
    for number, folder in enumerate(["train2017", "val2017"]):
        save(tmp_path / f"coco/{folder}/{number}.jpg", noise(number, 60, 60))
        url = f"http://images.cocodataset.org/{folder}/{number}.jpg"
        lists = {"neg_category_ids": [9], "not_exhaustive_category_ids": [4] * number}
        images.append({"id": number, "coco_url": url, "height": 60, "width": 60, **lists})
    categories = [{"id": i, "name": f, "frequency": f} for i, f in [(9, "r"), (4, "f")]]
    annotations = [{"id": 1, "image_id": 1, "category_id": 4, "segmentation": [SQUARE]}]
    path = tmp_path / "lvis/lvis_v1_val.json"
    save(path, {"images": images, "categories": categories, "annotations": annotations})
    dataset = read_dataset(path).require_usable().part("val")
    assert (dataset.benchmark, dataset.metadata["class_frequency"]) == ("lvis", ["f", "r"])
    assert [r["neg_category_ids"] for r in dataset.records] == [[1], [1]]
    assert [r["not_exhaustive_category_ids"] for r in dataset.records] == [[], [0]]


def test_panoptic(tmp_path):
    ids = np.repeat([0, 70000, 300], [1, 2, 3])[:, None].repeat(4, 1)
    colours = np.dstack([ids % 256, ids // 256 % 256, ids // 65536]).astype(np.uint8)
    save(tmp_path / "annotations/panoptic_val2017/1.png", colours)
    save(tmp_path / "val2017/1.jpg", noise(0, 6, 4))
    segments = [{"id": 300, "category_id": 92}, {"id": 70000, "category_id": 1, "iscrowd": 0}]
    content = {
        "images": [{"id": 1, "file_name": "1.jpg", "height": 6, "width": 4}],
        "annotations": [{"image_id": 1, "file_name": "1.png", "segments_info": segments}],
        "categories": [
            {"id": 1, "name": "person", "isthing": 1},
            {"id": 92, "name": "sky", "isthing": 0},
        ],
    }
    save(path := tmp_path / "annotations/panoptic_val2017.json", content)
    path.write_text(json.dumps(content))
    metadata = {
        "stuff_classes": ["person", "sky"],
        "thing_dataset_id_to_contiguous_id": {1: 0},
        "stuff_dataset_id_to_contiguous_id": {92: 1},
    }
    places = tmp_path / "val2017", path.with_suffix(""), path
    register_coco_panoptic("tiny_panoptic", metadata, *map(str, places))
    for source in (path, tmp_path, "tiny_panoptic"):
        dataset = as_task(read_dataset(source).require_usable(), semantic=True)
        assert (dataset.benchmark, dataset.metadata["is_thing"]) == ("panoptic", [True, False])
        assert label_map(dataset.records[0], 255)[:, 0].tolist() == [255, 0, 0, 1, 1, 1]
    segments.pop()
    save(path, content)
    assert finding(read_dataset(path), "does not list").examples[0].endswith("id 70000")


def test_cityscapes_is_read_from_gtfine_alone(tmp_path):
    scenes = random_scenes(0)
    write_cityscapes(tmp_path, scenes)
    for path in list(tmp_path.rglob("*instanceIds.png")):
        coarse = tmp_path / str(path.relative_to(tmp_path)).replace("gtFine", "gtCoarse")
        coarse.parent.mkdir(parents=True, exist_ok=True)
        coarse.write_bytes(path.read_bytes())
    dataset = read_dataset(tmp_path).require_usable()
    assert ["gtFine" in r["instance_ids_file"] for r in dataset.records] == [True] * 4
    assert dataset.benchmark == "cityscapes" and finding(dataset, "gtCoarse").files_left_out == 4
    assert len(read_dataset(tmp_path / "gtCoarse").require_usable().records) == 4


def test_registered_cityscapes_names_its_instance_maps(tmp_path):
    write_cityscapes(tmp_path, random_scenes(0))
    entries = [{"file_name": str(p), "annotations": []} for p in tmp_path.rglob("*8bit.png")]
    DatasetCatalog.register("tiny_cityscapes", lambda: entries)
    folder = str(tmp_path / "gtFine/val")
    MetadataCatalog.get("tiny_cityscapes").set(evaluator_type="cityscapes_instance", gt_dir=folder)
    dataset = read_dataset("tiny_cityscapes")
    maps = {record["instance_ids_file"] for record in dataset.records}
    assert dataset.benchmark == "cityscapes" and maps == set(map(str, tmp_path.rglob("*Ids.png")))


def test_vocs_void_is_not_background(tmp_path):
    dataset = as_task(read_dataset(write_voc(tmp_path, random_scenes(0))), semantic=True)
    for record in dataset.records:
        labels = label_map(record, 255, background=0)
        assert (labels[0] == 255).all() and (labels[1:] != 255).all()


def box(label, start, stop):
    return {"label": label, "shape_type": "rectangle", "points": [[start, start], [stop, stop]]}


def labelme(root, *shapes, **fields):
    save(root / "a.png", noise(0, 100, 100))
    save(root / "a.json", {"shapes": shapes, "imagePath": "a.png", **fields})
    return root


def test_a_background_shape_erases_from_the_shapes_before_it(tmp_path):
    shapes = box("ring", 10, 90), box("dot", 0, 5), box("_background_", 20, 80), box("core", 40, 60)
    dataset = read_dataset(labelme(tmp_path, *shapes)).require_usable()
    assert [annotation_area(a) for a in dataset.objects()] == [2800, 25, 400]
    assert dataset.classes == ["core", "dot", "ring"]


def test_an_image_inside_a_labelme_file(tmp_path):
    content = (labelme(tmp_path) / "a.png").read_bytes()
    labelme(tmp_path, box("a", 10, 50), imageData=base64.b64encode(content).decode())
    digest = image_digest(tmp_path / "a.png")
    (tmp_path / "a.png").unlink()
    for source in (tmp_path, tmp_path / "a.json"):
        (record,) = read_dataset(source).require_usable().records
        assert image_digest(record["file_name"]) == digest and len(record["annotations"]) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]


def test_labelme_files_apart_from_their_images(tmp_path):
    for number in range(8):
        save(tmp_path / f"photos/{number}.png", noise(number))
        save(tmp_path / f"json/{number}.json", {"shapes": [], "imagePath": f"{number}.png"})
    for source in (tmp_path, tmp_path / "json"):
        assert len(read_dataset(source).require_usable().records) == 8


def test_labelmes_voc_export(tmp_path):
    """labelme2voc.py numbers _background_ shapes too, and writes __ignore__ as class 255."""
    save(tmp_path / "class_names.txt", "_background_\ncat\ndog")
    for folder in ("JPEGImages", "SegmentationObjectVisualization"):
        save(tmp_path / folder / "a.jpg", noise(0, 1, 6))
    save(tmp_path / "SegmentationClass/a.png", np.uint8([[0, 2, 2, 0, 255, 2]]))
    save(tmp_path / "SegmentationObject/a.png", np.uint8([[0, 1, 1, 2, 0, 4]]))
    dataset = read_dataset(tmp_path).require_usable()
    found = [(dataset.classes[a["category_id"]], annotation_area(a)) for a in dataset.objects()]
    assert found == [("dog", 2), ("dog", 1)] and len(dataset.records[0]["ignored"]) == 1


def yolo(root, line, settings="names: [animal]"):
    save(root / "images/a.jpg", noise(0, 100, 100))
    save(root / "labels/a.txt", line)
    save(root / "data.yaml", f"train: images\n{settings}")
    return root


POSE = "0 0.5 0.5 0.9 0.9 " + " ".join(map(str, np.random.default_rng(0).uniform(0.1, 0.9, 24)))


def test_yolo_pose(tmp_path):
    dataset = read_dataset(yolo(tmp_path, POSE, "names: [animal]\nkpt_shape: [12, 2]"))
    (found,) = dataset.require_usable().objects()
    assert found["bbox"] == pytest.approx([5, 5, 95, 95]) and "segmentation" not in found
    assert found["keypoints"][2::3] == [2] * 12
    with pytest.raises(ValueError, match="kpt_shape"):
        read_dataset(yolo(tmp_path, POSE)).require_usable()


def test_yolo_pose_with_flags_names_and_mirror(tmp_path):
    settings = "nc: 1\nkpt_shape: [3, 3]\nflip_idx: [0, 2, 1]\nkpt_names:\n  0: [nose, a, b]"
    dataset = read_dataset(yolo(tmp_path, "0 .5 .5 .9 .9 .1 .2 2 .3 .4 1 0 0 0", settings))
    assert dataset.objects()[0]["keypoints"] == pytest.approx([10, 20, 2, 30, 40, 1, 0, 0, 0])
    assert dataset.metadata["keypoint_flip_map"] == [("a", "b")] and dataset.classes == ["0"]


def test_label_studios_yolo_export(tmp_path):
    (yolo(tmp_path, "0 .2 .2 .6 .2 .6 .6 .2 .6") / "data.yaml").unlink()
    save(tmp_path / "classes.txt", "box\n")
    save(tmp_path / "notes.json", {"categories": [{"id": 0, "name": "box"}], "info": {}})
    dataset = read_dataset(tmp_path).require_usable()
    assert dataset.classes == ["box"] and annotation_area(dataset.objects()[0]) == 1600


def test_yolo_names_in_another_case(tmp_path):
    save(tmp_path / "Images/Train/É.JPG", noise(0))
    save(tmp_path / "Labels/train/e\u0301.TXT", "0 .5 .5 .2 .2")
    save(tmp_path / "Data.YAML", "train: images\\train\\\nnames: [no]")
    dataset = read_dataset(tmp_path).require_usable()
    assert (dataset.classes, len(dataset.objects()), dataset.findings) == (["no"], 1, [])


def test_a_digest_of_labels_follows_their_content_alone(data):
    def digests():
        dataset = read_dataset(data)
        return [labels_digest(dataset, record) for record in dataset.records]

    def renumber(content):
        content["annotations"].reverse()
        for entry in content["annotations"]:
            entry["category_id"] = 9 - entry["category_id"]
        for entry in content["categories"]:
            entry["id"] = 9 - entry["id"]

    before = digests()
    edit_coco(data, renumber)
    assert digests() == before
    edit_coco(data, lambda content: content["annotations"].pop())
    assert [a == b for a, b in zip(digests(), before, strict=True)] == [False, True, True, True]


def test_spellings_of_a_class(tmp_path):
    names = ["crème brûlée", "cre\u0300me\u00a0brûlée ", "dog", "DOG"]
    dataset = read_dataset(labelme(tmp_path, *(box(name, 0, 9) for name in names)))
    assert dataset.classes == ["DOG", "crème brûlée", "dog"]
    assert finding(dataset, "differ only in case").examples == ["dog and DOG"]
