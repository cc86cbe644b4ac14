import re

import numpy as np
import pytest
from helpers import tiny_config

from panet_d2 import read_dataset
from panet_d2.data.dataset import Dataset
from panet_d2.data.semantic import as_task, label_map
from panet_d2.evaluation.counts import count_scores, thresholds_for
from panet_d2.evaluation.errors import match_images
from panet_d2.evaluation.page import render_page
from panet_d2.evaluation.thresholds import choose_thresholds
from panet_d2.inference.counting import suppress_duplicates
from panet_d2.inference.detections import class_areas
from panet_d2.inference.overlay import labels_as_detections
from panet_d2.masks.rle import from_patch
from panet_d2.weights.checkpoint import ModelCard


def square(x, side, score, kind=0):
    mask = from_patch(np.ones((side, side), bool), x, 0, 50, 100)
    return {"class_index": kind, "score": score, "bbox": [x, 0, side, side], "segmentation": mask}


def test_duplicates_fall_and_touching_or_nested_objects_do_not():
    whole, touching = square(0, 40, 0.9), square(40, 40, 0.7)
    nested, other_class = square(5, 12, 0.6), square(0, 40, 0.65, kind=1)
    copy, part = square(1, 40, 0.85), square(0, 30, 0.8)
    detections = [whole, copy, part, touching, other_class, nested]
    order = suppress_duplicates(detections, 0.1)
    assert order == [0, 3, 4, 5, 2, 1]
    # The nested one has an IoU of 0.16 with the part, whose own score has fallen below it.
    assert [detections[i]["score"] for i in order[:4]] == pytest.approx([0.9, 0.7, 0.65, 0.6])
    assert part["score"] < 0.4 and copy["score"] < 0.05


def truth(x, kind=0, crowd=0):
    return {"bbox": [x, 0, x + 10, 10], "category_id": kind, "iscrowd": crowd}


def found(x, score, kind=0):
    return {"bbox": [x, 0, 10, 10], "class_index": kind, "score": score}


def dataset_of(*images, classes="ab"):
    return Dataset("", [{"annotations": list(own)} for own in images], list(classes), {})


def test_each_class_gets_the_threshold_at_which_its_count_is_right():
    images, detections = [], []
    for number in range(12):
        images.append([truth(0), truth(20, kind=1), truth(80, crowd=1)])
        # Class b scores low, and a's false detections outscore b's true ones.
        detections.append([found(0, 0.9), found(40, 0.7), found(20, 0.3, 1), found(60, 0.1, 1)])
        detections[-1].append(found(80, 0.99))  # In a crowd, it is neither right nor wrong.
        images[-1] += [truth(100, kind=2)] * (number == 0)
    dataset = dataset_of(*images, classes="abc")
    card = ModelCard(tiny_config(), ["b", "c", "a"], [1, 2, 3])
    card.thresholds = choose_thresholds(card, [(dataset, detections)])
    assert card.thresholds == pytest.approx([0.2, 0.3, 0.8])  # The rare class has the common one.
    scores = count_scores(dataset, match_images(dataset, detections), thresholds_for(dataset, card))
    assert [own["count_error"] for own in scores["classes"].values()] == [0, 0, -100]
    assert choose_thresholds(card, [(dataset, [[]] * 12)]) == []


def test_a_count_is_not_made_up_with_noise():
    dataset = dataset_of([truth(20 * n) for n in range(20)])
    noise = [found(1000, 0.3 - n / 1000) for n in range(50)]
    detections = [[found(0, 0.9), found(20, 0.8), *noise]]
    threshold = choose_thresholds(ModelCard(tiny_config(), ["a"], [1]), [(dataset, detections)])[0]
    assert sum(d["score"] >= threshold for d in detections[0]) < 8


def test_the_figures_of_a_worked_example():
    dataset = dataset_of([truth(0), truth(20, kind=1), truth(40)], [truth(0, kind=1)])
    detections = [
        [found(0, 0.9), found(1, 0.8), found(20, 0.7), found(40, 0.2)],
        [found(0, 0.9, 1), found(0, 0.6), found(50, 0.6, 1)],
    ]
    scores = count_scores(dataset, match_images(dataset, detections), [0.5, 0.5])
    overall = [scores[key] for key in ("counted", "count_error", "precision", "recall", "F1")]
    assert overall == pytest.approx([6, 50, 100 / 3, 50, 40])
    assert scores["error_an_image"] == 2
    assert {(c["labelled"], c["found"]): c["count"] for c in scores["confusion"]} == {
        ("a", "a"): 1,
        ("b", "b"): 1,
        ("b", "a"): 1,
        ("a", None): 1,
        (None, "a"): 2,
        (None, "b"): 1,
    }
    rows = {row["threshold"]: row for row in scores["by_threshold"]}
    assert (rows[0.1]["recall"], rows[0.85]["precision"], rows[0.95]["precision"]) == (
        75,
        100,
        None,
    )


def test_the_page_shows_the_worst_image_first_and_names_stay_text(shapes):
    dataset = read_dataset(shapes)
    dataset.classes[0] = "<script>a</script>"
    detections = [labels_as_detections(record) for record in dataset.records]
    detections[0].append(detections[0][0] | {"score": 0.9})
    detections[2] += [detections[2][0] | {"score": 0.9}] * 2 + [detections[2][0] | {"score": 0.1}]
    page = render_page("<b>", dataset, detections, {"segm": {"AP": 1.0}}, [0.5] * 3)
    assert re.findall(r"(\d+).jpg <.*: ([^<]*)<", page) == [
        ("0003", "2 duplicate"),
        ("0001", "1 duplicate"),
    ]
    assert page.count("<img") == 4 and "<script" not in page and "<b>" not in page

    semantic = as_task(dataset, semantic=True)
    areas = [class_areas(label_map(record, 4, 0)) for record in semantic.records]
    areas[1] = class_areas(np.zeros((96, 128), int))
    page = render_page("", semantic, areas, {"sem_seg": {"mIoU": 1.0}}, [])
    assert re.findall(r"(\d+).jpg <", page) == ["0002"] and page.count("<img") == 3
