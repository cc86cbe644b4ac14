import json

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from PIL import Image

from panet_d2 import read_dataset
from panet_d2.data.semantic import label_map
from panet_d2.evaluation.scoring import score
from panet_d2.inference.detections import class_areas

LABELS = np.array([[0, 0, 1, 1], [0, 2, 2, 1], [0, 2, 2, 255]], np.uint8)
COLOURS = np.array([[9, 9, 200], [128, 64, 0], [0, 255, 0], [0, 0, 0]], np.uint8)


def folder_with(root, labels, classes="sky\nroad\ncar\n", palette=False):
    for name in ("images", "labels"):
        (root / name).mkdir(parents=True)
    Image.new("RGB", (4, 3)).save(root / "images/a.jpg")
    picture = Image.fromarray(labels)
    if palette:
        picture.putpalette(np.random.default_rng(0).integers(0, 256, 768, np.uint8).tolist())
    picture.save(root / "labels/a.png")
    (root / "classes.txt").write_bytes(classes.encode())
    return root


@pytest.mark.parametrize(
    "form",
    [
        {"labels": LABELS},
        {"labels": LABELS, "palette": True},
        {"labels": LABELS.astype(np.uint16)},
        {"labels": LABELS.clip(max=3)},
        {"labels": LABELS, "classes": "\ufeffsky \r\nroad\r\ncar\r\n\r\n"},
        {"labels": LABELS, "classes": "__ignore__\nsky\nroad\ncar"},
        {"labels": LABELS + 1, "classes": "0 void\n1 sky\n2: road\n3,car"},
        {
            "labels": COLOURS[LABELS.clip(max=3)],
            "classes": "9 9 200 sky\n128 64 0\troad\n0 255 0 car\n0 0 0 Void",
        },
    ],
)
def test_every_form_reads_the_same(tmp_path, form):
    dataset = read_dataset(folder_with(tmp_path, **form)).require_usable()
    assert dataset.semantic and dataset.classes == ["sky", "road", "car"]
    assert np.array_equal(label_map(dataset.records[0], 255), LABELS)


@pytest.mark.parametrize(
    ("labels", "value"), [(LABELS.clip(max=7), 7), (LABELS.clip(max=2) + 1, 3)]
)
def test_the_check_names_a_value_outside_the_class_list(panet, tmp_path, labels, value):
    done = panet("check", folder_with(tmp_path, labels), "--json")
    (fault,) = (f for f in json.loads(done.out)["findings"] if f["severity"] == "fault")
    assert done.status == 2 and f"value {value} in" in fault["examples"][0]


def test_a_registered_set(tmp_path):
    folder_with(tmp_path, LABELS)
    entry = {
        "file_name": str(tmp_path / "images/a.jpg"),
        "sem_seg_file_name": str(tmp_path / "labels/a.png"),
    }
    DatasetCatalog.register("semantic_set", lambda: [entry])
    MetadataCatalog.get("semantic_set").set(stuff_classes=["a", "b", "a"], ignore_label=255)
    dataset = read_dataset("semantic_set").require_usable()
    assert len(dataset.classes) == 3 and np.array_equal(label_map(dataset.records[0], 255), LABELS)


def test_scores_leave_out_void_and_absent_classes(tmp_path):
    dataset = read_dataset(folder_with(tmp_path, LABELS, "sky\nroad\ncar\nbus"))
    predicted = np.array([[0, 3, 1, 1], [0, 2, 1, 1], [0, 2, 2, 2]])
    scores = score(dataset, [class_areas(predicted)], ["sem_seg"])["sem_seg"]
    assert np.isnan(scores["IoU-bus"]) and scores["mIoU"] == scores["IoU-road"] == 75
    assert scores["pACC"] == pytest.approx(100 * 9 / 11)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (np.dstack([LABELS // 255 * 255] * 3), "0 0 0 background\n255 255 255 road"),
        (LABELS // 255 * 255, "0 0 0 background\n255 255 255 road"),
        (LABELS // 255 * 255, "0 background\n255 road"),
        (LABELS // 255 * 255, "background\nroad"),
    ],
)
def test_a_white_class_is_not_void(tmp_path, labels, classes):
    dataset = read_dataset(folder_with(tmp_path, labels, classes)).require_usable()
    assert np.array_equal(label_map(dataset.records[0], 255), LABELS // 255)


def test_a_colour_outside_the_list_is_not_void(tmp_path):
    blue = np.dstack([LABELS * 0, LABELS * 0, LABELS // 255 * 255])
    with pytest.raises(ValueError, match="value 0 0 255 in"):
        read_dataset(folder_with(tmp_path, blue, "0 0 0 sky\n9 9 9 road")).require_usable()
