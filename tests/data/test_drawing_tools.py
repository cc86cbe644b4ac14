"""CVAT, VIA, Label Studio and QuPath. The fields are those of their real exports."""

import numpy as np
import pycocotools.mask as mask_util
import pytest
from scenes import finding, noise, save

from panet_d2 import read_dataset
from panet_d2.masks.rle import to_rle


def image(path):
    save(path, noise(0, 50, 100))


def masks_of(dataset):
    masked = [a for a in dataset.objects() if "segmentation" in a]
    return [mask_util.decode(to_rle(a["segmentation"], 50, 100)) for a in masked]


def described(dataset):
    """Each object's class and box."""
    objects = dataset.require_usable().objects()
    return [(dataset.classes[a["category_id"]], *np.rint(a["bbox"]).astype(int)) for a in objects]


def cvat(root, body, meta=""):
    text = f"<annotations><version>1.1</version><meta>{meta}</meta>{body}</annotations>"
    save(root / "annotations.xml", f'<?xml version="1.0" encoding="utf-8"?>\n{text}')
    return root


def test_cvat_shapes(tmp_path):
    image(tmp_path / "images/a.jpg")
    shapes = """
        <polygon label="car" points="0,0;10,0;10,10" group_id="1"/>
        <polygon label="car" points="20,0;30,0;30,10" group_id="1"/>
        <box label="car" xtl="0" ytl="0" xbr="50" ybr="20" group_id="1"/>
        <mask label="bus" rle="1, 3, 2" left="40" top="30" width="3" height="2"/>
        <ellipse label="bus" cx="70" cy="25" rx="20" ry="5" rotation="90.00"/>
        <box label="bus" xtl="10" ytl="30" xbr="30" ybr="34" rotation="45"/>
        <box label="car" xtl="80.0" ytl="40.0" xbr="90.0" ybr="45.0"/>
        <polyline label="car" points="0,40;9,40;19,41;30,40"/><tag label="day"/>"""
    labels = "".join(
        f"<label><name>{name}</name><type>{kind}</type></label>"
        for name, kind in {"car": "any", "day": "tag", "bus": "any"}.items()
    )
    body = f'<image id="0" name="a.jpg" width="100" height="50">{shapes}</image>'
    cvat(tmp_path, body, f"<task><labels>{labels}</labels></task>")
    for source in (tmp_path, tmp_path / "annotations.xml"):
        dataset = read_dataset(source)
        assert dataset.classes == ["car", "bus"]
        assert described(dataset) == [
            ("car", 0, 0, 30, 10),
            ("bus", 40, 30, 43, 32),
            ("bus", 65, 5, 75, 45),
            ("bus", 12, 24, 28, 40),
            ("car", 80, 40, 90, 45),
        ]
        assert sum(f.objects_left_out for f in dataset.findings) == 3
    _, painted, _, slanted = masks_of(dataset)
    assert painted[30:32, 40:43].tolist() == [[0, 1, 1], [1, 0, 0]]
    assert slanted[37, 25] and not slanted[27, 25]  # It is turned clockwise.


def test_a_cvat_project_has_its_subsets_as_splits(tmp_path):
    body = ""
    for side, subset in enumerate(["Train", "Validation", "Test"], start=5):
        image(tmp_path / f"images/{subset}/a.jpg")
        box = f'<box label="car" xtl="0" ytl="0" xbr="{side}" ybr="9"/>'
        body += f'<image name="a.jpg" subset="{subset}" width="100" height="50">{box}</image>'
    dataset = read_dataset(cvat(tmp_path, body))
    found = [(r["split"], r["file_name"].split("/")[-2]) for r in dataset.records]
    assert found == [("train", "Train"), ("val", "Validation")]
    assert [box[3] for box in described(dataset)] == [5, 6] and finding(dataset, "test set")


def test_cvat_tracks(tmp_path):
    shapes = ""
    for frame in range(3):
        image(tmp_path / f"images/frame_{frame:06d}.PNG")
        shapes += f'<polygon frame="{frame}" outside="{frame // 2}" points="{frame},0;9,0;9,9"/>'
    dataset = read_dataset(cvat(tmp_path, f'<track id="0" label="car">{shapes}</track>'))
    assert described(dataset) == [("car", 0, 0, 9, 9), ("car", 1, 0, 9, 9)]


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ('<mask label="a" rle="1, 3" left="0" top="0" width="3" height="2"/>', "sum to 4"),
        ('<mask label="a" rle="1" left="0" top="0" width="99999" height="99999"/>', "not fit"),
        ('<polygon label="a" points="0,0;9,nan;9,9"/>', "finite"),
        ('<polygon points="0,0;9,0;9,9"/>', "'label' is missing"),
    ],
)
def test_damaged_cvat_shapes_are_named(shape, cause, tmp_path):
    image(tmp_path / "a.jpg")
    with pytest.raises(ValueError, match=rf"a\.jpg, \w+ 1 .*{cause}"):
        read_dataset(cvat(tmp_path, f'<image name="a.jpg">{shape}</image>')).require_usable()


def via_regions(*attributes):
    shapes = [
        {"name": "polygon", "all_points_x": [0, 10, 10], "all_points_y": [0, 0, 20]},
        {"name": "ellipse", "cx": 70, "cy": 25, "rx": 20, "ry": 5, "theta": 1.571},
        {"name": "polyline", "all_points_x": [20, 40, 40, 20], "all_points_y": [5, 5, 25, 6]},
        {"name": "rect", "x": 80, "y": 40, "width": 10, "height": 5},
    ]
    pairs = zip(shapes, attributes, strict=False)
    return [{"shape_attributes": shape, "region_attributes": own} for shape, own in pairs]


@pytest.mark.parametrize("form", ["VIA 1", "export", "project"])
def test_via(form, tmp_path):
    image(tmp_path / "a.jpg"), image(tmp_path / "b.jpg")
    names = ["cat", {"dog": True}, "cat", "dog"]
    regions = via_regions(*({"type": name, "image_quality": {"good": True}} for name in names))
    regions = dict(enumerate(regions)) if form == "VIA 1" else regions
    content = {"a.jpg9": {"filename": "a.jpg", "regions": regions}}
    content["b.jpg9"] = {"filename": "b.jpg", "regions": []}
    project = {"_via_settings": {}, "_via_img_metadata": content}
    save(tmp_path / "via.json", project if form == "project" else content)
    for source in (tmp_path, tmp_path / "via.json"):
        dataset = read_dataset(source)
        assert described(dataset) == [
            ("cat", 0, 0, 10, 20),
            ("dog", 65, 5, 75, 45),
            ("cat", 20, 5, 40, 25),
            ("dog", 80, 40, 90, 45),
        ]
        assert len(dataset.records) == finding(dataset, "no regions").files_left_out == 1


def test_via_classes_are_not_guessed(tmp_path):
    def read(*attributes):
        save(
            tmp_path / "via.json", {"a": {"filename": "a.jpg", "regions": via_regions(*attributes)}}
        )
        return read_dataset(tmp_path)

    image(tmp_path / "a.jpg")
    assert not read({}, {"note": ""}).named and read({"kind": "cat"}).classes == ["cat"]
    assert finding(read({"kind": "cat"}, {}), "with no class").count == 1
    with pytest.raises(ValueError, match=r"attributes \['colour', 'kind'\]"):
        read({"kind": "cat", "colour": "red"})


def result(kind, label="cat", **value):
    sizes = {"original_width": 100, "original_height": 50, "from_name": "label", "to_name": "image"}
    return {"type": f"{kind}labels", **sizes, "value": {**value, f"{kind}labels": [label]}}


def task(address, *results, **annotation):
    return {"data": {"image": address}, "annotations": [{"result": results, **annotation}]}


TRIANGLE = result("polygon", points=[[0, 0], [10, 0], [10, 40]])
# From Label Studio's own mask2rle, for rows 10 to 12 of columns 30 to 34, less the first pixel.
BRUSH = list(bytes.fromhex("00004e20391bff101b00bfffc05ec0309fff017b00c27ffceb4c00"))


def test_label_studio_shapes(tmp_path):
    image(tmp_path / "my cät (1).jpg")
    bare = {
        **TRIANGLE,
        "id": "r",
        "type": "polygon",
        "value": {"points": [[50, 0], [60, 0], [60, 20]]},
    }
    results = [
        TRIANGLE,
        result("brush", format="rle", rle=BRUSH),
        result("ellipse", x=70, y=50, radiusX=20, radiusY=10, rotation=90),
        result("rectangle", x=90, y=20, width=10, height=10, rotation=90),
        bare,
        {**bare, "type": "labels", "value": {**bare["value"], "labels": ["dog"]}},
        result("keypoint", x=5, y=5, width=0.3),
        result("rectangle", x=80, y=80, width=10, height=10, rotation=0),
    ]
    save(tmp_path / "project.json", [task("/data/upload/3/0a1b2c3d-my_c%C3%A4t_1.jpg", *results)])
    for source in (tmp_path, tmp_path / "project.json"):
        dataset = read_dataset(source)
        assert described(dataset) == [
            ("cat", 0, 0, 10, 20),
            ("cat", 30, 10, 35, 13),
            ("cat", 65, 5, 75, 45),
            ("cat", 85, 10, 90, 20),
            ("dog", 50, 0, 60, 10),
            ("cat", 80, 40, 90, 45),
        ]
    assert masks_of(dataset)[1].sum() == 14 and not masks_of(dataset)[1][10, 30]


def test_label_studio_tasks(tmp_path):
    for name in ("a b", "skipped", "empty", "twice", "new"):
        image(tmp_path / f"photos/{name}.jpg")
    twice = task("s3://bucket/photos/twice.jpg", TRIANGLE, TRIANGLE, updated_at="2024-02")
    twice["annotations"].append({"result": [TRIANGLE], "updated_at": "2024-01"})
    tasks = [
        task("/data/local-files/?d=photos/a%20b.jpg", TRIANGLE),
        task("photos/skipped.jpg", was_cancelled=True),
        task("photos/empty.jpg"),
        twice,
        {"data": {"image": "photos/new.jpg"}, "predictions": [{"result": [TRIANGLE]}]},
    ]
    save(tmp_path / "project.json", tasks)
    dataset = read_dataset(tmp_path).require_usable()
    assert [len(record["annotations"]) for record in dataset.records] == [1, 0, 2]
    assert finding(dataset, "skipped").files_left_out == 2
    region = {**TRIANGLE["value"], "original_width": 100, "original_height": 50}
    save(tmp_path / "project.json", [{"image": "photos/new.jpg", "label": [region]}])  # JSON-MIN
    assert described(read_dataset(tmp_path)) == [("cat", 0, 0, 10, 20)]


def test_two_uploads_of_one_name_do_not_share_an_image(tmp_path):
    image(tmp_path / "a.jpg")
    save(tmp_path / "p.json", [task(f"/data/upload/1/{n * 8}-a.jpg", TRIANGLE) for n in "12"])
    assert finding(read_dataset(tmp_path), "are missing").count == 2


def test_what_label_studio_imported_from_coco_comes_back_as_it_was(tmp_path):
    image(tmp_path / "a.jpg")
    other_part = result("polygon", points=[[20, 0], [30, 0], [30, 40]])
    boxes = [result("rectangle", x=0, y=0, width=width, height=40) for width in (60, 11)]
    boxes = [box | {"from_name": "label_rectangles"} for box in boxes]
    save(tmp_path / "p.json", [task("a.jpg", boxes[0], TRIANGLE, other_part, boxes[1], TRIANGLE)])
    assert described(read_dataset(tmp_path)) == [("cat", 0, 0, 30, 20), ("cat", 0, 0, 10, 20)]


@pytest.mark.parametrize("brush", [BRUSH[:-4], [255] * 40, [300], "text"])
def test_a_damaged_brush_is_a_fault(brush, tmp_path):
    image(tmp_path / "a.jpg")
    save(tmp_path / "p.json", [task("a.jpg", result("brush", rle=brush))])
    assert "region 1" in finding(read_dataset(tmp_path), "Malformed").examples[0]


def square(left, top, side):
    return (np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]) * side + [left, top]).tolist()


def feature(kind, coordinates, name=None, role="annotation"):
    properties = {"objectType": role} | ({"classification": {"name": name}} if name else {})
    geometry = {"type": kind, "coordinates": coordinates}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def test_qupath(tmp_path):
    features = [
        feature("MultiPolygon", [[square(0, 0, 20), square(5, 5, 10)], [square(8, 8, 2)]], "Gland"),
        feature("Polygon", [square(50, 0, 40)], "Tumor"),
        feature("Polygon", [square(60, 10, 5)], "Positive", role="cell"),
        feature("Polygon", [square(0, 30, 9)], "Ignore*"),
        feature("Point", [3, 3]),
    ]
    image(tmp_path / "images/a.ome.tif"), image(tmp_path / "images/b.tif")
    save(tmp_path / "labels/a.geojson", {"type": "FeatureCollection", "features": features})
    save(tmp_path / "labels/b.tif.geojson", [])
    dataset = read_dataset(tmp_path)
    assert described(dataset) == [("Gland", 0, 0, 20, 20), ("Positive", 60, 10, 65, 15)]
    assert masks_of(dataset)[0].sum() == 304 and len(dataset.records[0]["ignored"]) == 1
    assert len(dataset.records) == sum(f.objects_left_out for f in dataset.findings) == 2


def test_geojson_that_cannot_be_placed_is_a_fault(tmp_path):
    image(tmp_path / "a.tif")
    features = [feature("Polygon", [square(0, 0, 9)])]
    save(
        tmp_path / "a.geojson", {"type": "FeatureCollection", "features": features, "crs": {"a": 1}}
    )
    save(tmp_path / "lost.geojson", features)
    with pytest.raises(ValueError, match=r"(?s)must be in pixels.*missing.*lost"):
        read_dataset(tmp_path).require_usable()
