"""Random scenes, and a writer of them for each dataset format."""

import base64
import io
import json

import numpy as np
import pycocotools.mask as mask_util
from PIL import Image

from panet_d2.masks.rle import to_rle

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


def write_cvat(root, scenes):
    body = ""
    for stem, height, width, objects in scenes:
        save(root / "images" / f"{stem}.png", np.zeros((height, width), np.uint8))
        body += f'<image name="{stem}.png" width="{width}" height="{height}">'
        for name, points in objects:
            listed = ";".join(f"{x},{y}" for x, y in points)
            body += f'<polygon label="{name}" points="{listed}"/>'
        body += "</image>"
    save(root / "all.xml", f"<annotations>{body}</annotations>")
    return root


def write_label_studio(root, scenes):
    tasks = []
    for stem, height, width, objects in scenes:
        save(root / f"{stem}.png", np.zeros((height, width), np.uint8))
        percent = 100 / np.array([width, height])
        values = [{"points": (p * percent).tolist(), "polygonlabels": [n]} for n, p in objects]
        results = [{"from_name": "label", "value": value} for value in values]
        tasks.append({"data": {"image": f"{stem}.png"}, "annotations": [{"result": results}]})
    save(root / "all.json", tasks)
    return root


def write_qupath(root, scenes):
    for stem, height, width, objects in scenes:
        save(root / f"{stem}.png", np.zeros((height, width), np.uint8))
        features = [
            {"type": "Feature", "properties": {"classification": {"name": name}}}
            | {"geometry": {"type": "Polygon", "coordinates": [points.tolist()]}}
            for name, points in objects
        ]
        save(root / f"{stem}.geojson", features)
    return root


WRITERS = [write_coco, write_labelme, write_yolo, write_voc, write_cityscapes, write_label_maps]
WRITERS += [write_cvat, write_label_studio, write_qupath]


def noise(seed, height=40, width=40):
    """An image that is like no other."""
    return np.random.default_rng(seed).integers(0, 256, (height, width), np.uint8)


def finding(dataset, words):
    """The one finding whose message has these words, if there is one."""
    (found,) = [f for f in dataset.findings if words in f.message] or [None]
    return found
