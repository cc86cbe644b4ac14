"""Mirroring never changes a label."""

import itertools
import json

import cv2
import numpy as np
import pytest
from helpers import edit_coco, recipe_for, tiny_config

from panet_d2 import read_dataset
from panet_d2.data.loader import training_loader
from panet_d2.data.sides import mirrored_keypoints, mirrored_names
from panet_d2.data.splits import Splits
from panet_d2.data.symmetry import Symmetry
from panet_d2.plan.fit import fit_to_data

PAIRS = [
    ("left_lung", "right_lung"),
    ("front-Left door", "front-Right door"),
    ("LEFT", "right"),
    ("leftarm", "rightarm"),
    ("l_eye", "r_eye"),
    ("LShoulder", "RShoulder"),
    ("eye_L", "eye_R"),
    ("Kidney (Lt)", "Kidney (Rt)"),
    ("hand.L.001", "hand.R.001"),
    ("wheel_FL", "wheel_FR"),
    ("bright_left", "bright_right"),
]


@pytest.mark.parametrize("pair", PAIRS)
def test_paired_names_swap(pair):
    assert mirrored_names(["nose", *pair]) == [0, 2, 1]
    assert mirrored_keypoints({"keypoint_names": [pair[1], "nose", pair[0]]}) == [2, 1, 0]


@pytest.mark.parametrize(
    "names", [["lamp", "ramp"], list("ABLR"), ["row A", "row B", "row L", "row R"]]
)
def test_other_names_stay(names):
    assert mirrored_names(names) == list(range(len(names)))


def test_keypoints_pair_when_run_together_and_by_the_datas_own_map():
    assert mirrored_keypoints({"keypoint_names": ["lwrist", "rwrist"]}) == [1, 0]
    given = {"keypoint_names": ["a", "b", "c"], "keypoint_flip_map": [("a", "c")]}
    assert mirrored_keypoints(given) == [2, 1, 0]


def drawn_set(folder, names, shape_of, count=24):
    """Each image has one object of each class. ``shape_of(index, random)`` gives its corners."""
    random, images, annotations = np.random.default_rng(0), [], []
    for number in range(count):
        pixels = random.integers(0, 40, (96, 96, 3), np.uint8)
        for index in range(len(names)):
            points = shape_of(index, random)
            cv2.fillPoly(pixels, [points.astype(np.int32)], (200, 200, 200))
            annotation = {"id": len(annotations) + 1, "image_id": number, "category_id": index}
            annotations.append(annotation | {"segmentation": [points.ravel().tolist()]})
        cv2.imwrite(folder / f"{number}.png", pixels)
        images.append({"id": number, "file_name": f"{number}.png"})
    categories = [{"id": index, "name": name} for index, name in enumerate(names)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "annotations.json").write_text(json.dumps(content))
    return read_dataset(folder)


SQUARE = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
DIAMOND = np.array([[0, -1], [1, 0], [0, 1], [-1, 0]])
ARROW = np.array([[-1, -1], [1, 0], [-1, 1]])


def anywhere(*outlines):
    return lambda i, random: outlines[i] * random.uniform(7, 12) + random.uniform(14, 82, 2)


def on_its_side(index, random):
    return SQUARE * 10 + [24 + 48 * index, 48] + random.uniform(-8, 8, 2)


@pytest.mark.parametrize("name", ["quick/panet", "quick/stlnet"])
def test_a_label_is_never_on_the_wrong_side(name, tmp_path):
    dataset = drawn_set(tmp_path, ["left_lung", "right_lung"], on_its_side, count=4)
    cfg, semantic = tiny_config({"INPUT.CROP.ENABLED": False}, name), "stlnet" in name
    dataset = Splits(dataset, {}).as_task(semantic=semantic).train
    left, mirrored = dataset.classes.index("left_lung"), 0
    for item in itertools.chain(*itertools.islice(training_loader(cfg, dataset), 10)):
        if semantic:
            columns = (item["sem_seg"] == left).nonzero()[:, 1]
        else:
            columns = item["instances"].gt_boxes.tensor[item["instances"].gt_classes == left, 2]
        assert 0 < columns.max() < 48
        mirrored += (item["image"][0].numpy() != cv2.imread(item["file_name"])[..., 2]).any()
    assert mirrored > 3


@pytest.mark.parametrize(
    ("names", "shape_of", "flip", "turns"),
    [
        (["square", "diamond"], anywhere(SQUARE, DIAMOND), "horizontal", True),
        (["up", "down"], anywhere(-ARROW[:, ::-1], ARROW[:, ::-1]), "horizontal", False),
        (["east", "west"], anywhere(ARROW, -ARROW), "none", False),
        (["links", "rechts"], on_its_side, "none", False),
        (["left lung", "right lung"], on_its_side, "horizontal", False),
        (["arrow"], anywhere(ARROW), "horizontal", False),
    ],
)
def test_the_recipe_mirrors_and_turns_only_where_harmless(names, shape_of, flip, turns, tmp_path):
    drawn_set(tmp_path, names, shape_of)
    settings = {"DATASETS.TRAIN": (str(tmp_path),), "MODEL.DEVICE": "cpu"}
    cfg = recipe_for(settings)
    assert (flip, turns) == (cfg.INPUT.RANDOM_FLIP, cfg.INPUT.QUARTER_TURNS)


def test_a_few_examples_show_nothing_but_the_user_decides(tmp_path):
    dataset = drawn_set(tmp_path, ["square", "diamond"], anywhere(SQUARE, DIAMOND), count=5)
    assert "too few examples" in Symmetry(dataset).against_mirroring()
    settings = {"DATASETS.TRAIN": (str(tmp_path),), "INPUT.RANDOM_FLIP": "horizontal"}
    assert recipe_for(settings).INPUT.RANDOM_FLIP == "horizontal"


@pytest.mark.parametrize(
    ("first", "second", "flip", "tta"),
    [
        ("disc", "square", "horizontal", True),
        ("left hand", "right hand", "horizontal", False),
        ("left ventricle", "aorta", "none", False),
    ],
)
def test_any_config_heeds_sided_names(first, second, flip, tta, data):
    def rename(content):
        content["categories"][0]["name"], content["categories"][1]["name"] = first, second

    cfg = tiny_config()
    fit_to_data(cfg, Splits(read_dataset(edit_coco(data, rename)), {}))
    assert (flip, tta) == (cfg.INPUT.RANDOM_FLIP, cfg.TEST.AUG.FLIP)
