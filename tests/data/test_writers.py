"""What is written is read back the same, or a finding says what was lost."""

import json

import numpy as np
import pycocotools.mask as mask_util
import pytest
import shapely
import yaml
from helpers import edit_coco
from PIL import Image
from pycocotools.coco import COCO
from scenes import noise, save

from panet_cli.options import FORMATS as OFFERED
from panet_d2 import read_dataset
from panet_d2.data.images import read_record_image
from panet_d2.data.writers import FORMATS, open_writer, write_dataset
from panet_d2.masks.rle import from_bitmap, to_rle

SIZE = 60, 80


def hard_masks():
    y, x = np.indices(SIZE)
    distance = np.hypot(x - 30, y - 28)
    return [
        (distance < 25) & (distance > 15) | (distance < 6),  # an island in a hole
        (x == 79) & (y == 59),
        x == y,  # pixels that touch at their corners
        np.ones(SIZE, bool),
        (x < 5) & (y < 7) | (x > 70) & (y > 50),
        np.hypot(x - 60, y - 9) < 2.5,
        noise(0, *SIZE) > 127,
    ]


def coco_set(root, masks, name="a.png", **fields):
    save(root / name, noise(1, *SIZE))
    annotations = [
        {"id": n, "image_id": "first", "category_id": "x", "segmentation": mask, **fields}
        for n, mask in enumerate(masks)
    ]
    content = {"images": [{"id": "first", "file_name": name}], "annotations": annotations}
    save(root / "annotations.json", content | {"categories": [{"id": "x", "name": "no"}]})
    return root


def bitmaps(dataset):
    return [mask_util.decode(to_rle(a["segmentation"], *SIZE)) > 0 for a in dataset.objects()]


def test_the_command_offers_every_format():
    assert list(FORMATS) == OFFERED


@pytest.mark.parametrize("format", FORMATS)
def test_a_round_trip_keeps_holes_parts_and_single_pixels(format, tmp_path):
    drawn = [
        [[5, 5, 30, 30, 30, 5, 5, 30]],  # It crosses itself.
        [[2, 2, 20, 2, 20, 20, 2, 20], [10, 10, 40, 10, 40, 30, 10, 30]],  # They overlap.
        [[-6, 4.3, 12.1, 4.3, 12.1, 70]],
    ]
    source = read_dataset(coco_set(tmp_path / "in", [*map(from_bitmap, hard_masks()), *drawn]))
    write_dataset(source, tmp_path / "out", format)
    back = read_dataset(tmp_path / "out").require_usable()
    assert back.classes == ["no"] and not back.model_labelled
    for before, after in zip(bitmaps(source), bitmaps(back), strict=True):
        assert (before & after).sum() >= 0.99 * (before | after).sum()


def test_geojson_is_valid_and_yolo_stays_inside_the_image(tmp_path):
    drawn = [[[5, 5, 30, 30, 30, 5, 5, 30]], [[-6, 4, 12, 4, 12, 70]]]
    source = coco_set(tmp_path / "in", [*map(from_bitmap, hard_masks()), *drawn])
    write_dataset(source, tmp_path / "geo", "geojson")
    shapes = shapely.from_geojson((tmp_path / "geo/a.geojson").read_text()).geoms
    assert all(shape.is_valid for shape in shapes)
    assert sorted(len(part.interiors) for part in shapes[0].geoms) == [0, 1]
    for part in shapely.get_parts(shapely.get_parts(shapes)):
        assert part.exterior.is_ccw and not any(hole.is_ccw for hole in part.interiors)
    (finding,) = write_dataset(source, tmp_path / "yolo", "yolo")
    assert "holes and parts" in finding.message
    numbers = np.array((tmp_path / "yolo/labels/a.txt").read_text().split(), float)
    assert numbers.min() >= 0 and numbers.max() <= 1
    settings = yaml.safe_load((tmp_path / "yolo/data.yaml").read_text())
    assert settings == {"train": "images", "val": "images", "names": {0: "no"}}


def test_coco_has_what_label_studio_requires(tmp_path):
    """Its importer takes ids for numbers, and every segmentation for a list of polygons."""
    source = coco_set(tmp_path / "in", list(map(from_bitmap, hard_masks())))
    content = json.loads((source / "annotations.json").read_text("utf-8-sig"))
    content["annotations"][0]["iscrowd"] = 1
    save(source / "annotations.json", content)
    write_dataset(source, tmp_path / "out")
    coco = COCO(tmp_path / "out/annotations.json")
    assert list(coco.imgs) == list(coco.cats) == [1] and coco.anns[1]["iscrowd"] == 1
    for annotation, mask in zip(coco.anns.values(), hard_masks(), strict=True):
        assert all(len(polygon) >= 6 for polygon in annotation["segmentation"])
        assert (
            annotation["area"]
            == mask.sum()
            == pytest.approx(coco.annToMask(annotation).sum(), 0.01)
        )


@pytest.mark.parametrize("format", FORMATS)
def test_splits_equal_names_and_the_mark_of_a_model_survive(format, tmp_path, panet):
    triangle = [{"label": "é", "points": [[2, 2], [30, 2], [30, 30]]}]
    for seed, name in enumerate(["train/p/a.png", "train/q/a.jpg", "train/b.png", "val/a.png"]):
        save(image := tmp_path / "in" / name, noise(seed))
        labels = {"shapes": triangle * seed, "description": "Model-labelled by a test"}
        save(image.with_suffix(".json"), labels)
    done = panet("convert", tmp_path / "in", "--output", tmp_path / "out", "--format", format)
    assert done.status == 0, done.err
    back = read_dataset(tmp_path / "out").require_usable()
    found = {
        (r["split"], r["file_name"].split("/")[-1]): len(r["annotations"]) for r in back.records
    }
    names = [("train", "p_a.png"), ("train", "q_a.jpg"), ("train", "b.png"), ("val", "a.png")]
    assert found == {name: count for count, name in enumerate(names)}
    assert (back.classes, back.model_labelled) == (["é"], "Model-labelled by a test")
    with pytest.raises(ValueError, match="apart from the data"):
        write_dataset(back, tmp_path / "out/again")


@pytest.mark.parametrize("format", FORMATS)
def test_boxes_and_keypoints_are_kept_or_named(format, tmp_path):
    source = coco_set(tmp_path / "in", [[]], bbox=[4, 6, 20, 30], keypoints=[9, 9, 2, 0, 0, 0])
    lost = " ".join(f.message for f in write_dataset(source, tmp_path / "out", format))
    (annotation,) = read_dataset(tmp_path / "out").require_usable().objects()
    assert annotation["bbox"] == pytest.approx([4, 6, 24, 36], abs=1e-3)
    if format in ("labelme", "geojson"):
        assert "Keypoints are not" in lost and "read back as masks" in lost
    else:
        assert not lost and "segmentation" not in annotation
        assert annotation["keypoints"][:3] == pytest.approx([9.5, 9.5, 2], abs=1e-3)


def test_labels_that_ignore_exif_still_lie_on_their_objects(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    save(tmp_path / "in/a.json", {"shapes": [], "imageHeight": 60, "imageWidth": 80})
    Image.fromarray(noise(0, *SIZE)).save(tmp_path / "in/a.jpg", exif=exif)
    write_dataset(tmp_path / "in", tmp_path / "out", "geojson")
    images = [read_record_image(read_dataset(tmp_path / n).records[0]) for n in ("in", "out")]
    assert np.array_equal(*images)


def test_only_our_own_output_is_replaced(data, tmp_path):
    write_dataset(data, tmp_path / "out", "yolo")
    write_dataset(data, tmp_path / "out", "coco")
    assert not (tmp_path / "out/labels").exists()
    edit_coco(tmp_path / "out", lambda content: content["annotations"].pop())
    with pytest.raises(ValueError, match="has changed since"):
        write_dataset(data, tmp_path / "out")
    save(tmp_path / "mine/photo.png", noise(0))
    with pytest.raises(ValueError, match=r"photo\.png is not recorded"):
        write_dataset(data, tmp_path / "mine")
    with pytest.raises(ValueError, match="apart from the data"):
        write_dataset(data, data / "copy")


@pytest.mark.parametrize("format", FORMATS)
def test_a_stream_that_breaks_off_leaves_a_whole_dataset(format, tmp_path):
    annotation = {"category_id": 0, "bbox": [0, 0, 9, 9], "iscrowd": 0, "score": 0.5}
    annotation["segmentation"] = from_bitmap(hard_masks()[0])
    record = {"image_id": 1, "height": 60, "width": 80, "annotations": [annotation]}
    with pytest.raises(KeyboardInterrupt), open_writer(tmp_path, format, ["cell"]) as writer:
        for name in ("day/a.png", "day/A.jpg"):
            save(writer.add({**record, "file_name": name}), noise(0, *SIZE))
        writer.add({**record, "file_name": "b.png"})
        writer.discard_last()
        raise KeyboardInterrupt
    assert len(read_dataset(tmp_path).require_usable().objects()) == 2


@pytest.mark.parametrize("format", ["coco-rle", "geojson"])
def test_a_polygon_that_covers_no_pixel_is_counted(format, tmp_path):
    source = coco_set(tmp_path / "in", [[[1, 1, 9, 9, 5, 5]], [[1, 1, 9, 1, 9, 9]]])
    source = read_dataset(source)
    source.objects()[0]["segmentation"] = [[1, 1, 9, 1, 5, 1]]
    (finding,) = write_dataset(source, tmp_path / "out", format)
    assert finding.objects_left_out == len(read_dataset(tmp_path / "out").objects()) == 1
