import json
import logging
import math
import os
import re

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from panet_d2.data.dataset import Dataset
from panet_d2.evaluation.results import read_results
from panet_d2.evaluation.scoring import score_as_read
from panet_d2.masks.rle import from_bitmap

# PANET_FUZZ_EXAMPLES asks for a longer run, on new inputs.
EXAMPLES = int(os.environ.get("PANET_FUZZ_EXAMPLES", 0))
seeded = settings(
    max_examples=EXAMPLES or 150,
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
SQUARE = from_bitmap(np.pad(np.ones((10, 10), bool), ((5, 5), (5, 15))))


def score_results(path, dataset, voc=False):
    return score_as_read(dataset, read_results(path, dataset), voc=voc)


def dataset(classes=("Café", "dog"), files=("val/a.jpg", "val/b.jpg"), **fields):
    """Each image has one square, of the next class."""
    square = {"bbox": [5, 5, 15, 15], "iscrowd": 0, "segmentation": SQUARE}
    records = [
        {"file_name": f"/data/{name}", "image_id": i + 1, "height": 20, "width": 30}
        | {"annotations": [square | {"category_id": i % len(classes)}]}
        for i, name in enumerate(files)
    ]
    ids = {i + 1: i for i in range(len(classes))}
    return Dataset("the data", records, list(classes), ids, **fields)


def entry(**fields):
    return {"image_id": 1, "category_id": 1, "score": 0.9, "segmentation": SQUARE} | fields


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "results.json").write_text(json.dumps(content))
        return tmp_path / "results.json"

    return save


@pytest.fixture
def messages(caplog):
    """The command's logging keeps records from pytest's handler at the root."""
    logger = logging.getLogger("panet_d2.evaluation")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, logger.name):
        yield caplog
    logger.removeHandler(caplog.handler)


def counts(detections):
    return [len(found) for found in detections]


@pytest.mark.parametrize("name", ["Café", "CAFÉ", "cafe\u0301", " café "])
def test_class_names_match_in_any_spelling_and_outrank_ids(name, saved):
    scores = score_results(saved([entry(category=name, category_id=2)]), dataset())
    assert scores["segm"]["AP-Café"] == 100


def test_classes_that_differ_in_case_alone_stay_apart(saved):
    results = [entry(category="A"), entry(category="a", image_id=2)]
    assert score_results(saved(results), dataset(["A", "a"]))["segm"]["AP"] == 100


def test_the_class_object_is_the_datas_only_class_or_an_error(saved):
    path = saved([entry(category="object"), entry(category="object", image_id=2)])
    assert score_results(path, dataset(["nucleus"]))["segm"]["AP"] == 100
    with pytest.raises(ValueError, match=r"2 are of classes that it lacks \('object'\).*'dog'"):
        score_results(path, dataset())


def test_another_splits_image_of_the_same_name_is_never_scored(saved, messages):
    both = [entry(file_name=f"{split}/a.jpg") for split in ("train", "train", "val")]
    assert counts(read_results(saved(both), dataset())) == [1, 0]
    assert "2 are of images that it lacks ('train/a.jpg')" in messages.text
    with pytest.raises(ValueError, match="do not fit"):
        read_results(saved(both[:2]), dataset())


@pytest.mark.parametrize("name", ["b.jpg", "./B.JPG", "C:\\set\\val\\b.jpg", "/colab/copy/b.jpg"])
def test_file_names_match_from_another_machine_and_outrank_ids(name, saved):
    assert counts(read_results(saved([entry(file_name=name)]), dataset())) == [0, 1]


@pytest.mark.parametrize(
    ("names", "files"),
    [(["a.jpg"], ["p1/a.jpg", "p2/a.jpg"]), (["p1/a.jpg", "p2/a.jpg"], ["a.jpg"])],
)
def test_names_that_do_not_pair_off_are_refused(names, files, saved):
    with pytest.raises(ValueError, match="match"):
        read_results(saved([entry(file_name=name) for name in names]), dataset(files=files))


def test_a_files_own_lists_of_images_and_classes_explain_its_ids(saved):
    lists = {"images": [{"id": 1, "file_name": "b.jpg"}], "categories": [{"id": 1, "name": "dog"}]}
    scores = score_results(saved(lists | {"annotations": [entry()]}), dataset())
    assert scores["segm"]["AP-dog"] == 100


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"segmentation": [[0, 0, 9, 0, math.nan, 9]]}, "finite"),
        ({"segmentation": [[0, 0, 9, 0, 1e9, 1e9]]}, "far outside"),
        ({"segmentation": {"size": [20, 30], "counts": "1111"}}, "damaged RLE"),
        ({"segmentation": None, "bbox": [5, 5, 10, 10]}, "no mask"),
        ({"score": math.nan}, "score is nan"),
        ({"bbox": [0, 0, math.inf, 1]}, "finite"),
        ({"bbox": [9, 9, -4, 1]}, "negative"),
    ],
)
def test_a_bad_detection_is_named(change, cause, saved):
    with pytest.raises(ValueError, match=f"detection number 2: .*{cause}"):
        read_results(saved([entry(), entry(**change)]), dataset())


def test_an_empty_mask_is_a_false_detection_and_the_masks_are_still_scored(saved):
    results = [entry(), entry(segmentation=[], score=1, bbox=[0, 0, 1, 1])]
    assert score_results(saved(results), dataset())["segm"]["AP-Café"] == 50


def test_keypoint_results_need_no_box(saved):
    data = dataset(["person"], ["a.jpg"], metadata={"keypoint_names": ["head", "foot"]})
    data.objects()[0]["keypoints"] = [5.5, 5.5, 2, 15.5, 15.5, 2]
    results = [entry(segmentation=None, keypoints=[5, 5, 1, 15, 15, 1])]
    scores = score_results(saved(results), data)
    assert scores["keypoints"]["AP"] == scores["bbox"]["AP"] == 100


def test_detections_beyond_the_cap_are_counted(saved, messages):
    score_results(saved([entry()] * 103), dataset())
    assert "passes over 3 of the 103 detections" in messages.text


IMAGES = {"val/a.jpg": 0, "VAL/b.jpg": 1, "train/a.jpg": None, "val/c.jpg": None}
CLASSES = {"café": 0, "dog": 1, "cat": None}


@seeded
@given(st.lists(st.tuples(st.sampled_from([*IMAGES]), st.sampled_from([*CLASSES])), min_size=1))
def test_every_detection_is_used_where_it_belongs_or_counted(saved, messages, named):
    messages.clear()
    path = saved([entry(file_name=f, category=c, score=n) for n, (f, c) in enumerate(named)])
    places = {(IMAGES[f], CLASSES[c], n) for n, (f, c) in enumerate(named)}
    expected = {place for place in places if None not in place}
    try:
        detections, said = read_results(path, dataset()), "".join(set(messages.messages))
        assert expected
    except ValueError as error:
        detections, said = [], str(error)
    used = [(i, d["class_index"], d["score"]) for i, own in enumerate(detections) for d in own]
    assert sorted(used) == sorted(expected)
    assert len(used) + sum(map(int, re.findall(r"(\d+) are of", said))) == len(named)


numbers = st.integers(-3, 40) | st.floats() | st.integers()
anything = st.recursive(
    st.none() | st.booleans() | numbers | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=8,
)
runs = st.lists(st.integers(0, 600), max_size=8).map(
    lambda c: np.diff([0, *sorted(c), 600]).tolist()
)
counts_text = st.text(st.characters(min_codepoint=40, max_codepoint=130), max_size=12)
changes = st.sampled_from(range(len(SQUARE["counts"]))).flatmap(
    lambda at: counts_text.map(lambda text: SQUARE["counts"][:at] + text + SQUARE["counts"][at:])
)
FIELDS = {
    "image_id": st.integers(0, 3),
    "category_id": st.integers(0, 3),
    "file_name": st.sampled_from([*IMAGES, "/", "..", "\\"]),
    "category": st.sampled_from([*CLASSES]),
    "score": numbers,
    "frame": st.integers(0, 1),
    "bbox": st.lists(numbers, min_size=4, max_size=4),
    "keypoints": st.lists(numbers, min_size=6, max_size=6),
    "segments_info": st.lists(st.fixed_dictionaries({"id": numbers})),
    "segmentation": st.lists(st.lists(numbers, max_size=10), max_size=3)
    | st.fixed_dictionaries(
        {"counts": runs | counts_text | changes | anything},
        optional={"size": st.just([20, 30]) | anything},
    ),
}
one_field = st.one_of(
    st.tuples(st.just(key), values | anything)
    for key, values in [*FIELDS.items(), *[("segmentation", FIELDS["segmentation"])] * 5]
)
entries = st.lists(st.lists(one_field, max_size=2).map(lambda c: entry(**dict(c))), max_size=2)
listed = st.lists(st.fixed_dictionaries({"id": anything, "name": anything})) | anything
documents = st.fixed_dictionaries(
    {"annotations": entries}, optional={"images": listed, "categories": listed}
)


@seeded
@given(entries | documents | anything)
def test_any_file_gives_scores_or_an_error_that_names_it(saved, content):
    data = dataset(metadata={"keypoint_names": ["head", "foot"]})
    for annotation in data.objects():
        annotation["keypoints"] = [5.5, 5.5, 2, 15.5, 15.5, 2]
    try:
        scores = score_results(saved(content), data, voc=True)
    except ValueError as error:
        assert "results.json" in str(error)
    else:
        assert all(0 <= task["AP"] <= 100 for task in scores.values())
