"""Whatever is in a label file, reading it ends soon, in a dataset, a fault or a ValueError.

PANET_FUZZ_EXAMPLES=5000 makes a longer search, with a new seed each time.
"""

import json
import os
from xml.sax.saxutils import escape

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scenes import noise, save

from panet_d2 import read_dataset
from panet_d2.data.check import summarize
from panet_d2.data.identity import labels_digest
from panet_d2.data.semantic import label_map
from panet_d2.files import parse_yaml
from panet_d2.masks.rle import crop, damaged_rles, from_bitmap, to_rle

LONGER = int(os.environ.get("PANET_FUZZ_EXAMPLES", 0))
fuzz = settings(
    max_examples=LONGER or 60,
    derandomize=not LONGER,
    deadline=10_000,
    database=None,
    suppress_health_check=list(HealthCheck),
)

EXTREMES = [0, -1, 0.5, 1e5, 1e9, -1e9, 2**31, 2**64, 1e308, 10**400, float("nan"), float("inf")]
numbers = st.integers(-5, 45) | st.floats(-0.1, 1.1) | st.sampled_from(EXTREMES)
words = st.text(max_size=8) | st.sampled_from(
    ["", ".", "/", "..", "a.png", "\0", "\ud800", "x" * 300, "_background_", "__ignore__", "mask"]
)
values = st.recursive(
    st.none() | st.booleans() | numbers | words | st.lists(numbers, max_size=9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=2),
    max_leaves=4,
)
OUTER, INNER = [2, 2, 30, 2, 30, 30, 2, 30], [9, 9, 20, 9, 20, 20]
RLE = from_bitmap(np.tri(40, dtype=bool))
COCO = {
    "images": [{"id": 1, "file_name": "a.png", "height": 40, "width": 40}],
    "categories": [{"id": 1, "name": "a", "supercategory": "b", "keypoints": ["c"]}],
    "annotations": [
        {"id": 1, "image_id": 1, "category_id": 1, "iscrowd": 0, "area": 9, **shape}
        for shape in (
            {"segmentation": [OUTER, INNER], "bbox": [2, 2, 28, 28]},
            {"segmentation": RLE, "keypoints": [3, 3, 2], "attributes": {}},
            {"segmentation": {"size": [40, 40], "counts": [5, 5, 1590]}},
            {"bbox": [2, 2, 9, 9]},
        )
    ],
}
PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGP4DwABAQEAsTj2FAAAAABJRU5ErkJggg=="
)
LABELME = {
    "imagePath": "a.png",
    "imageData": None,
    "imageHeight": 40,
    "imageWidth": 40,
    "shapes": [
        {"label": "a", "points": [[2, 2], [30, 2], [30, 30]], "group_id": 1},
        {
            "label": "a",
            "points": [[5, 5], [6, 6]],
            "shape_type": "mask",
            "mask": PIXEL,
            "group_id": 1,
        },
        {"label": "b", "points": [[9, 9], [14, 9]], "shape_type": "circle"},
        {"label": "_background_", "points": [[9, 9], [20, 20]], "shape_type": "rectangle"},
    ],
}
VOC = {
    "filename": "a.png",
    "size": {"height": 40, "width": 40},
    "object": {"name": "a", "difficult": 0, "bndbox": {"xmin": 1, "ymin": 1, "xmax": 9, "ymax": 9}},
}
YOLO = {
    "lines": [[0, 0.5, 0.5, 0.2, 0.2], [0, 0.1, 0.1, 0.5, 0.1, 0.5, 0.5]],
    "yaml": {"path": ".", "train": ".", "val": ["."], "nc": 1, "names": {"0": "a"}},
}
POSE = {
    "lines": [[0, 0.5, 0.5, 0.2, 0.2, 0.5, 0.5, 2]],
    "yaml": {
        "train": ".",
        "nc": 1,
        "kpt_shape": [1, 3],
        "flip_idx": [0],
        "kpt_names": {"0": ["a"]},
    },
}


def places(content):
    """Each container with each of its keys, at any depth."""
    if isinstance(content, dict | list):
        for key in list(content) if isinstance(content, dict) else range(len(content)):
            yield content, key
            yield from places(content[key])


@st.composite
def mutated(draw, valid):
    """A valid file with a few values replaced or removed, which gets further than noise would."""
    content = json.loads(json.dumps(valid))
    for _ in range(draw(st.integers(1, 3))):
        container, key = draw(st.sampled_from(list(places(content)) or [({0: 0}, 0)]))
        if draw(st.integers(0, 5)):
            container[key] = draw(numbers | values)
        else:
            del container[key]
    return content


def as_xml(tag, content):
    if isinstance(content, list):
        return "".join(as_xml(tag, item) for item in content)
    if isinstance(content, dict):
        return f"<{tag}>{''.join(as_xml(*item) for item in content.items())}</{tag}>"
    return f"<{tag}>{escape(str(content))}</{tag}>"


def write_json(content):
    return {"a.json": json.dumps(content)}


def write_voc(content):
    return {"a.xml": as_xml("annotation", content)}


def write_yolo(content):
    lines = content.get("lines")
    lines = (
        [" ".join(map(str, n)) if type(n) is list else str(n) for n in lines]
        if type(lines) is list
        else [str(lines)]
    )
    settings = content.get("yaml")
    # A path that leads out of the folder would have the test read whatever lies there.
    text = json.dumps(settings).replace("/", "_").replace("..", "_")
    return {"a.txt": "\n".join(lines), "data.yaml": text}


FORMATS = {
    "coco": (COCO, write_json),
    "labelme": (LABELME, write_json),
    "voc": (VOC, write_voc),
    "yolo": (YOLO, write_yolo),
    "pose": (POSE, write_yolo),
}


@pytest.fixture
def folder(tmp_path):
    save(tmp_path / "set/a.png", noise(0))
    return tmp_path / "set"


def read_whole(folder, files, *, skip=False):
    """The dataset if it is usable, after doing with it what the commands do."""
    for name, text in files.items():
        (folder / name).write_bytes(text.encode(errors="replace"))
    try:
        dataset = read_dataset(folder, skip_bad_images=skip)
    except ValueError as error:
        assert str(error)
        return None
    json.dumps(summarize(dataset), allow_nan=False)
    if any(finding.severity == "fault" for finding in dataset.findings):
        return None
    for record in dataset.records:
        labels_digest(dataset, record)
        label_map(record, 255)
        for annotation in record["annotations"]:
            x0, y0, x1, y1 = annotation["bbox"]
            assert 0 <= x0 < x1 <= 40 and 0 <= y0 < y1 <= 40
            assert 0 <= annotation["category_id"] < len(dataset.classes)
            stated = [*annotation.get("stated_bbox", ()), annotation.get("area", 0)]
            assert np.isfinite([*stated, *annotation.get("keypoints", ())]).all()
    return dataset


@pytest.mark.parametrize("name", FORMATS)
def test_the_fuzzer_starts_from_valid_files(name, folder):
    valid, write = FORMATS[name]
    assert read_whole(folder, write(valid)).objects()


@pytest.mark.parametrize("name", FORMATS)
@fuzz
@given(st.data(), st.booleans())
def test_any_value_in_any_place(name, folder, data, skip):
    valid, write = FORMATS[name]
    read_whole(folder, write(data.draw(mutated(valid))), skip=skip)


@pytest.mark.parametrize("name", FORMATS)
@fuzz
@given(st.data(), st.text("<>[]{}&*!:,\"'\\ \n-#0e", max_size=5))
def test_damaged_text(name, folder, data, insert):
    valid, write = FORMATS[name]
    files = write(valid)
    file = data.draw(st.sampled_from(sorted(files)))
    start = data.draw(st.integers(0, len(files[file])))
    files[file] = files[file][:start] + insert + files[file][start + data.draw(st.integers(0, 9)) :]
    read_whole(folder, files)


def coco_with(segmentation, **image):
    annotations = [{"id": 1, "image_id": 1, "category_id": 1, "segmentation": segmentation}]
    return write_json({**COCO, "images": [COCO["images"][0] | image], "annotations": annotations})


@fuzz
@given(
    st.integers(0, 130), st.integers(0, 3), st.text(st.characters(max_codepoint=130), max_size=9)
)
def test_damaged_rle(folder, start, length, insert):
    counts = RLE["counts"][:start] + insert + RLE["counts"][start + length :]
    if dataset := read_whole(folder, coco_with({**RLE, "counts": counts})):
        for annotation in dataset.objects():
            rle = to_rle(annotation["segmentation"], 40, 40)
            assert not len(damaged_rles([rle])) and crop(rle)[0].any()


BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30)
)
ENTITIES = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))
HOSTILE = {
    "labelled as 1000000000×": coco_with(
        [[0, 0, 9e8, 0, 9e8, 9e8], [5e8, 9, 6e8, 9, 6e8, 99]], height=10**9, width=10**9
    ),
    "far outside": coco_with([[0, 0, 1e9, 0, 5, 5]]),
    "outline is over": coco_with([[-390, 0, 390, 1] * 3000]),
    "over 10,000 polygons": coco_with([INNER] * 10_001),
    "lie in each other": coco_with(
        [[n / 50, n / 50, 40 - n / 50, n / 50, 20, 40 - n / 50] for n in range(600)]
    ),
    "labelled as 100000×": write_json(LABELME | {"imageHeight": 10**5, "imageWidth": 10**5}),
    "not valid JSON": {"a.json": '{"images": ' + "[" * 10**6},
    "aliases expanded": {"a.txt": "0 .5 .5 .2 .2", "data.yaml": f"{BOMB}names: *a30"},
    "nested more than": {"a.txt": "0 .5 .5 .2 .2", "data.yaml": "names: " + "[" * 10**5},
    "nc must be": {"a.txt": "0 .5 .5 .2 .2", "data.yaml": "train: .\nnc: 1000000000000"},
    "amplification": {
        "a.xml": f'<!DOCTYPE a [<!ENTITY e0 "x">{ENTITIES}]><annotation>&e10;</annotation>'
    },
}


@pytest.mark.parametrize("message", HOSTILE)
def test_what_would_exhaust_the_machine_is_refused(message, folder):
    for name, text in HOSTILE[message].items():
        save(folder / name, text)
    with pytest.raises(ValueError, match=message):
        read_dataset(folder).require_usable()


@pytest.mark.parametrize("text", ["a: !!python/name:os.getcwd", "a: &a [*a]", "a: !!int x", BOMB])
def test_yaml_is_plain_and_bounded(text):
    with pytest.raises(ValueError, match="mine is not valid YAML"):
        parse_yaml(text, "mine")


def test_yaml_may_have_aliases():
    assert parse_yaml("a: &a {b: 1}\nc: {<<: *a}", "mine") == {"a": {"b": 1}, "c": {"b": 1}}
