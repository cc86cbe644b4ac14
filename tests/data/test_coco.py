import json
import shutil

import pytest
from helpers import edit_coco

from panet_d2 import files, read_dataset
from panet_d2.data.dataset import annotation_area
from panet_d2.data.holdout import hold_out, hold_out_by_name

SQUARE = [10, 10, 50, 10, 50, 50, 10, 50]


def first(**changes):
    return lambda content: content["annotations"][0].update(changes)


def every(**changes):
    return lambda content: [annotation.update(changes) for annotation in content["annotations"]]


HARMLESS = {
    "crowd flag on all": every(iscrowd=1),
    "crowd flag from CVAT": first(iscrowd=1, attributes={"occluded": False}),
    "one id": every(id=0),
    "repeated categories": lambda c: c.update(categories=c["categories"] * 2),
    "project as a category": lambda c: c["categories"].append({"id": 0, "name": "disc"}),
    "repeated image entry": lambda c: c["images"].append(dict(c["images"][0])),
    "no sizes": lambda c: [image.update(height=0, width=None) for image in c["images"]],
    "two-point polygon": lambda c: c["annotations"].append(
        {**c["annotations"][0], "segmentation": [[1, 1, 9, 9]]}
    ),
}
FAULTS = {
    "annotation 1 .image_id 99": first(image_id=99),
    "annotation 1 .category_id 7": first(category_id=7),
    "annotation 1 .its mask is 5×5": first(segmentation={"size": [5, 5], "counts": [25]}),
    "Damaged RLE masks: annotations.json, annotation 1": first(
        segmentation={"size": [96, 128], "counts": "12"}
    ),
    "annotation 1 .a polygon needs": first(segmentation=[[1, 2, 3, 4, 5, 6, 7]]),
    "annotation 1 .it has no mask, and its bbox is None": first(segmentation=[], bbox=None),
    "between 0 and 1": every(segmentation=[[0.1, 0.1, 0.5, 0.1, 0.5, 0.6]]),
    "x1, y1, x2, y2": every(segmentation=[], bbox=[70, 50, 120, 90]),
    "Duplicate image ids": lambda c: c["images"][1].update(id=1),
    "another class": lambda c: c["categories"].append({"id": 1, "name": "other"}),
    "missing: .*gone.jpg": lambda c: c["images"][0].update(file_name="gone.jpg"),
    "128×96, labelled as 64×96": lambda c: c["images"][0].update(width=64),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_quirks_give_the_clean_result(name, data):
    clean = read_dataset(data)
    changed = read_dataset(edit_coco(data, HARMLESS[name])).require_usable()
    assert (changed.records, changed.classes, changed.class_ids) == (
        clean.records,
        clean.classes,
        [1, 2, 3],
    )


@pytest.mark.parametrize("message", FAULTS)
def test_faults_name_their_place_and_cause(message, data, panet):
    edit_coco(data, FAULTS[message])
    with pytest.raises(ValueError, match=message):
        read_dataset(data).require_usable()
    assert panet("check", data).status == 2


def test_a_real_crowd_region_stays_one(data):
    count = len(read_dataset(data).objects())
    assert len(read_dataset(edit_coco(data, first(iscrowd=1))).objects()) == count - 1


def test_an_inner_ring_is_a_hole(data):
    dataset = read_dataset(
        edit_coco(data, first(segmentation=[SQUARE, [20, 20, 30, 20, 30, 30, 20, 30]]))
    )
    assert annotation_area(dataset.objects()[0]) == 40 * 40 - 10 * 10


def test_splits_with_equal_file_names_are_not_mixed(shapes, tmp_path):
    for split in ("train2017", "val2017"):
        shutil.copytree(shapes, tmp_path / split)
    (tmp_path / "annotations").mkdir()
    path = shutil.copy(shapes / "annotations.json", tmp_path / "annotations/instances_val2017.json")
    (tmp_path / "val2017/0002.jpg").unlink()
    assert all("val2017" in record["file_name"] for record in read_dataset(path).records)
    shutil.copy(shapes / "0002.jpg", tmp_path / "val2017")
    with pytest.raises(ValueError, match="in both"):
        read_dataset(shutil.copy(path, tmp_path / "annotations/all.json"))


@pytest.mark.parametrize("text", ["", "{", "[]", '{"images": 3}'])
def test_other_json_is_refused_in_both_output_forms(text, tmp_path, panet):
    (tmp_path / "a.json").write_text(text)
    assert "a.json" in panet("check", tmp_path / "a.json").err
    done = panet("check", tmp_path / "a.json", "--json")
    assert done.status == 2 and json.loads(done.out)["findings"][0]["severity"] == "fault"


def test_the_size_limit(data, monkeypatch):
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 100)
    with pytest.raises(ValueError, match="the limit is"):
        read_dataset(data)


@pytest.mark.parametrize("cut", [hold_out, hold_out_by_name])
def test_holding_out_ignores_order_and_keeps_copies_together(data, cut):
    dataset = read_dataset(data)
    dataset.records = [
        {**dataset.records[0], "file_name": f"photo{i // 3}_jpg.rf.{i}.jpg"} for i in range(60)
    ]
    train, val = (
        {r["file_name"].split(".")[0] for r in part.records} for part in cut(dataset, 0.2)
    )
    assert (len(train), len(val)) == (16, 4)
    backwards = cut(dataset.with_records(dataset.records[::-1]), 0.2)[1]
    assert {record["file_name"].split(".")[0] for record in backwards.records} == val
