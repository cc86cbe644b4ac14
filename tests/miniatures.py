"""A few generated images, laid out as the public datasets are when they have been downloaded."""

import json

import numpy as np
import pycocotools.mask as mask_util
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES
from PIL import Image

from panet_d2.masks.rle import from_bitmap

SIZE = HEIGHT, WIDTH = 64, 96
COCO_THINGS = [{"id": c["id"], "name": c["name"]} for c in COCO_CATEGORIES if c["isthing"]]


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def rectangles(random, count):
    """Each is x0, y0, x1, y1. RandomState's numbers are the same in every numpy."""
    corners = random.randint(0, [WIDTH - 30, HEIGHT - 30], (count, 2))
    return np.hstack([corners, corners + random.randint(7, 45, (count, 2))]).clip(0, SIZE[::-1] * 2)


def painted(boxes, values, ground=0):
    labels = np.full(SIZE, ground, np.int32)
    for (x0, y0, x1, y1), value in zip(boxes, values, strict=True):
        labels[y0:y1, x0:x1] = value
    return labels


def photo(path, labels):
    colours = np.random.RandomState(sum(path.name.encode())).randint(0, 256, (61, 3), np.uint8)
    return save(path, colours[labels % 61])


def outline(box):
    x0, y0, x1, y1 = box.tolist()
    return [x0, y0, x1, y0, x1, y1, x0, y1]


def guesses(random, masks, classes):
    """Detections near some masks, each of which is (class, bitmap); a few are of a wrong class."""
    for own, mask in masks * 2:
        rle = from_bitmap(np.roll(mask, random.randint(-2, 3, 2), (0, 1)))
        category = own if random.rand() < 0.7 else classes[random.randint(len(classes))]
        yield {"category_id": int(category), "segmentation": rle, "score": random.rand()}


def coco_content(images, categories, random, count=2, objects=3):
    """Writes the images, and returns what the annotation file holds."""
    content = {"info": {}, "images": [], "annotations": [], "categories": categories}
    for image in range(1, count + 1):
        boxes, name = rectangles(random, objects), f"{image:012d}.jpg"
        photo(images / name, painted(boxes, range(1, objects + 1)))
        content["images"].append({"id": image, "file_name": name, "height": HEIGHT, "width": WIDTH})
        for box in boxes:
            extent = (box[2:] - box[:2]).tolist()
            content["annotations"].append(
                {"id": len(content["annotations"]) + 1, "image_id": image, "iscrowd": 0}
                | {"category_id": categories[random.randint(len(categories))]["id"]}
                | {"segmentation": [outline(box)], "bbox": box[:2].tolist() + extent}
                | {"area": extent[0] * extent[1]}
            )
    return content


def coco(root, random):
    for split in ("train2017", "val2017"):
        content = coco_content(root / "coco" / split, COCO_THINGS, random)
        save(root / f"coco/annotations/instances_{split}.json", content)


def lvis(root, random):
    """Returns the annotation file and results for it."""
    categories = [{"id": i + 1, "name": f"kind_{i}", "frequency": "rcf"[i % 3]} for i in range(7)]
    content, results = coco_content(root / "val2017", categories, random, count=12), []
    for image in content["images"]:
        own = [a for a in content["annotations"] if a["image_id"] == image["id"]]
        present = sorted({a["category_id"] for a in own})
        image["coco_url"] = f"http://images.cocodataset.org/val2017/{image.pop('file_name')}"
        image["neg_category_ids"] = [i for i in range(1, 8) if i not in present][:2]
        image["not_exhaustive_category_ids"] = present[: image["id"] % 2]
        shapes = [mask_util.frPyObjects(a["segmentation"], *SIZE)[0] for a in own]
        masks = [(a["category_id"], mask_util.decode(s)) for a, s in zip(own, shapes, strict=True)]
        found = guesses(random, masks * (70 if image["id"] == 2 else 1), range(1, 8))
        results += [{"image_id": image["id"], **guess} for guess in found]
    for annotation in content["annotations"]:
        del annotation["iscrowd"]
    return save(root / "lvis_v1_val.json", content), results


def panoptic(root, random):
    """Returns the annotation file, and a results file in the same format."""
    categories = [{"id": i, "name": f"kind_{i}", "isthing": int(i < 4)} for i in range(1, 7)]
    files = {"panoptic_val2017": [], "results": []}
    images = coco_content(root / "val2017", categories, random, count=12)["images"]
    for image in images:
        boxes, name = rectangles(random, 7), image["file_name"].replace("jpg", "png")
        for file, annotations in files.items():
            classes = [5, 6, 1, 1, 2, 3, 2]
            if file == "results":
                boxes = (boxes + random.randint(-3, 4, boxes.shape)).clip(0)
                classes[random.randint(2, 7)] = 3
            ids = painted(boxes, 70001 * np.arange(1, 8))
            segments = [
                {"id": int(own), "category_id": classes[own // 70001 - 1], "area": int(area)}
                | {"iscrowd": int(file != "results" and own == 3 * 70001 and image["id"] % 2)}
                for own, area in zip(*np.unique(ids, return_counts=True), strict=True)
                if own
            ]
            annotations.append(
                {"image_id": image["id"], "file_name": name, "segments_info": segments}
            )
            save(
                root / "annotations" / file / name, (ids[..., None] >> [0, 8, 16]).astype(np.uint8)
            )
    truth = {"images": images, "annotations": files["panoptic_val2017"], "categories": categories}
    return (
        save(root / "annotations/panoptic_val2017.json", truth),
        save(root / "annotations/results.json", {"annotations": files["results"]}),
    )


def cityscapes(root, random, count=2):
    """Road, with void, a caravan and a group of cars among the objects."""
    from cityscapesscripts.helpers.labels import id2label

    values = [4, 23, 29000, 26, 26000, 26001, 24000, 33000]
    train_ids = np.array([id2label[label].trainId for label in range(34)], np.uint8)
    for split, city in (("train", "aachen"), ("val", "lindau")):
        for frame in range(count):
            boxes, name = rectangles(random, len(values)), f"{city}_{frame:06d}_000019"
            ids = painted(boxes, values, ground=7)
            labels = np.where(ids < 1000, ids, ids // 1000).astype(np.uint8)
            photo(root / f"cityscapes/leftImg8bit/{split}/{city}/{name}_leftImg8bit.png", ids)
            objects = [
                {"label": id2label[v // 1000 or v].name + "group" * (v == 26)}
                | {"polygon": np.reshape(outline(box - [0, 0, 1, 1]), (4, 2)).tolist()}
                for v, box in zip(values, boxes, strict=True)
            ]
            for ending, content in {
                "instanceIds.png": ids.astype(np.uint16),
                "labelIds.png": labels,
                "labelTrainIds.png": train_ids[labels],
                "polygons.json": {"imgHeight": HEIGHT, "imgWidth": WIDTH, "objects": objects},
            }.items():
                save(root / f"cityscapes/gtFine/{split}/{city}/{name}_gtFine_{ending}", content)


def ade20k(root, random):
    """After detectron2's prepare_ade20k_sem_seg.py, which makes the last folder."""
    root = root / "ADEChallengeData2016"
    for split, short in (("training", "train"), ("validation", "val")):
        for name in (f"ADE_{short}_{number:08d}" for number in (1, 2)):
            labels = painted(rectangles(random, 3), [1, 20, 150]).astype(np.uint8)
            photo(root / f"images/{split}/{name}.jpg", labels)
            save(root / f"annotations/{split}/{name}.png", labels)
            save(root / f"annotations_detectron2/{split}/{name}.png", labels - 1)


def mapillary(root, random, version="v1.2"):
    """A pixel of ``instances`` is 256 times its label, plus its object's number."""
    labels = [
        {"name": name, "readable": name.split("--")[-1].title(), "color": [i, i, i]}
        | {"instances": name.startswith(("animal", "object")), "evaluate": i < 3}
        for i, name in enumerate(
            ["animal--bird", "construction--flat--road", "object--vehicle--car", "void--unlabeled"]
        )
    ]
    root = root / "mapillary_vistas"
    save(root / (f"config_{version}.json" if version else "config.json"), {"labels": labels})
    for split in ("training", "validation"):
        for name in (f"--{split}{number}_Ab" for number in (1, 2)):
            ids = painted(
                [[2, 2, 9, 9], [10, 5, 40, 30], [45, 5, 90, 30], [20, 35, 60, 60]],
                [768, 0, 512, 513],
                256,
            )
            photo(root / split / f"images/{name}.jpg", ids + random.randint(60))
            save(root / split / version / f"instances/{name}.png", ids.astype(np.uint16))
            save(root / split / version / f"labels/{name}.png", (ids >> 8).astype(np.uint8))


def voc(root, random):
    root = root / "VOC2007"
    for split, names in {"trainval": ["000005", "000007"], "test": ["000001"]}.items():
        save(root / f"ImageSets/Main/{split}.txt", "".join(f"{name}\n" for name in names))
        for name in names:
            boxes = np.array([[4, 4, 44, 50], [50, 10, 90, 60]]) + random.randint(3)
            photo(root / f"JPEGImages/{name}.jpg", painted(boxes, [1, 2]))
            objects = "".join(
                f"<object><name>{kind}</name><difficult>0</difficult><bndbox><xmin>{x0 + 1}</xmin>"
                f"<ymin>{y0 + 1}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
                for kind, (x0, y0, x1, y1) in zip(("chair", "dog"), boxes, strict=True)
            )
            size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height><depth>3</depth></size>"
            text = f"<annotation><filename>{name}.jpg</filename>{size}{objects}</annotation>"
            save(root / f"Annotations/{name}.xml", text)
