"""One random dataset, written in every format, reads back the same."""

import base64
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pycocotools.mask as mask_util
import pytest
from helpers import ROOT
from PIL import Image

from panet_d2 import read_dataset
from panet_d2.engine.scoring import score
from panet_d2.layers.rle import to_rle
from panet_d2.report.overlay import labels_as_detections

LABEL_IDS = {"person": 24, "car": 26, "bus": 28}


def random_scenes(seed):
    """Images of up to four polygons, each in a quarter of its own so that none overlap."""
    random, scenes = np.random.default_rng(seed), []
    for number in range(4):
        height, width = (int(side) for side in random.integers(40, 90, 2))
        objects = []
        for quarter in random.permutation(4)[: random.integers(1, 5) if number else 0]:
            angles = (np.arange(6) + random.random(6) * 0.8) * np.pi / 3
            unit = np.stack([np.cos(angles), np.sin(angles)], 1) * random.uniform(
                0.12, 0.22, (6, 1)
            )
            points = (unit + np.array(divmod(quarter, 2)) / 2 + 0.25) * (width, height)
            objects.append((str(random.choice(list(LABEL_IDS))), points))
        scenes.append((f"scène {number}", height, width, objects))
    return scenes


def rle_of(points, height, width):
    return to_rle([points.ravel().tolist()], height, width)


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8-sig")


def label_map(height, width, objects, value=lambda number, _: number, dtype=np.uint8):
    labels = np.zeros((height, width), dtype)
    for number, (name, points) in enumerate(objects, start=1):
        labels[mask_util.decode(rle_of(points, height, width)) > 0] = value(number, name)
    return labels


def write_coco(root, scenes):
    images, annotations = [], []
    for number, (stem, height, width, objects) in enumerate(scenes):
        save(root / "images" / f"{stem}.PNG", np.zeros((height, width), np.uint8))
        images.append(
            {
                "id": number,
                "file_name": f"C:\\me\\{stem}.png",
                "height": str(height),
                "width": width,
            }
        )
        for name, points in objects:
            flat = mask_util.decode(rle_of(points, height, width)).ravel("F")
            runs = np.diff([0, *np.flatnonzero(np.diff(flat, prepend=0)), flat.size]).tolist()
            forms = [
                [points.ravel().tolist()],
                points.ravel().tolist(),
                [points.astype(str).tolist()],
                rle_of(points, height, width),
                {"size": [height, width], "counts": runs},
            ]
            ids = {"image_id": str(number), "category_id": float(LABEL_IDS[name])}
            annotations.append({**ids, "segmentation": forms[len(annotations) % len(forms)]})
    categories = [{"id": number, "name": name} for name, number in LABEL_IDS.items()]
    save(
        root / "labels/all.json",
        {"images": images, "annotations": annotations, "categories": categories},
    )
    return root / "labels/all.json"


def write_labelme(root, scenes):
    for stem, height, width, objects in scenes:
        save(root / f"{stem}.png", np.zeros((height, width), np.uint8))
        shapes = [{"label": name, "points": points.tolist()} for name, points in objects]
        if objects:
            png = io.BytesIO()
            Image.fromarray(label_map(height, width, objects[:1])[1:, 1:]).save(png, "PNG")
            code = base64.b64encode(png.getvalue()).decode()
            shapes[0] |= {"shape_type": "mask", "points": [[1, 1], [width, height]], "mask": code}
        save(root / f"{stem}.json", {"shapes": shapes, "imagePath": "..\\renamed.png"})
    return root


def write_yolo(root, scenes):
    names = "".join(f"  {number}: {name}\r\n" for name, number in LABEL_IDS.items())
    save(root / "data.yaml", f"path: /elsewhere\ntrain: ../train/images\nnames:\n{names}")
    for stem, height, width, objects in scenes:
        save(root / "train/images" / f"{stem}.png", np.zeros((height, width), np.uint8))
        lines = [[LABEL_IDS[name], *(points / (width, height)).ravel()] for name, points in objects]
        if lines:
            save(
                root / "train/labels" / f"{stem}.txt",
                "\r\n\r\n".join(" ".join(map(str, line)) for line in lines),
            )
    return root


def write_voc(root, scenes):
    for stem, height, width, objects in scenes:
        save(root / "JPEGImages" / f"{stem}.jpg", np.zeros((height, width), np.uint8))
        labels = label_map(height, width, objects)
        labels[0] = 255
        save(root / "SegmentationObject" / f"{stem}.png", labels)
        nodes = "".join(f"<object><name>{name}</name></object>" for name, _ in objects)
        save(root / "Annotations" / f"{stem}.xml", f"<annotation>{nodes}</annotation>")
    return root


def write_cityscapes(root, scenes):
    for stem, height, width, objects in scenes:
        save(
            root / f"leftImg8bit/val/city/{stem}_leftImg8bit.png",
            np.zeros((height, width), np.uint8),
        )
        labels = label_map(
            height, width, objects, lambda n, name: 1000 * LABEL_IDS[name] + n, np.uint16
        )
        save(root / f"gtFine/val/city/{stem}_gtFine_instanceIds.png", labels)
    return root / "gtFine/val"


def write_label_maps(root, scenes):
    for number, (stem, height, width, objects) in enumerate(scenes):
        save(root / "images" / f"{stem}.png", np.zeros((height, width), np.uint8))
        labels = label_map(height, width, objects, lambda n, _: 300 * n, np.uint16)
        colours = np.stack([labels % 256, labels // 256, labels * 0], 2).astype(np.uint8)
        save(
            root / "masks" / f"{stem}_mask.{['png', 'TIF'][number % 2]}",
            labels if number < 2 else colours,
        )
    return root


WRITERS = [write_coco, write_labelme, write_yolo, write_voc, write_cityscapes, write_label_maps]


def perfect_score(dataset, task):
    return score(dataset, [labels_as_detections(r) for r in dataset.records], [task])[task]["AP"]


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
