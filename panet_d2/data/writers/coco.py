"""COCO JSON, with polygons or with RLE."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
import pycocotools.mask as mask_util

from ...masks.rle import to_rle
from ..dataset import Annotation, Record, annotation_area
from .base import DatasetWriter, plain_numbers
from .outlines import joined

__all__ = ["CocoRleWriter", "CocoWriter"]


@dataclass
class _File:
    """One split's. Its annotations go straight to disk, and its list of images comes last."""

    stream: IO[str]
    images: dict[int, dict[str, Any]] = field(default_factory=dict)
    last_image_id: int = 0
    objects: int = 0


class CocoWriter(DatasetWriter):
    """Crowds are polygons too, because Label Studio's importer fails on any RLE."""

    title = "COCO"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._files: dict[str, _File] = {}
        if not (self.category_ids and all(type(id_) is int for id_ in self.category_ids)):
            self.category_ids = list(range(1, len(self.classes) + 1))

    def _file(self, split: str) -> _File:
        if split not in self._files:
            points = {"keypoints": self.keypoint_names} if self.keypoint_names else {}
            categories = [
                {"id": id_, "name": name, **points}
                for id_, name in zip(self.category_ids, self.classes, strict=True)
            ]
            about = {"info": {"description": self.description}, "licenses": []}
            stream = (self.folder / split / "annotations.json").open("w", encoding="ascii")
            stream.write(json.dumps(about | {"categories": categories})[:-1] + ', "annotations": [')
            self._files[split] = _File(stream)
        return self._files[split]

    def write(self, record: Record, image: Path) -> None:
        split = record.get("split", "")
        file, image_id = self._file(split), record["image_id"]
        # Other tools sort the ids, and take them for numbers.
        if not isinstance(image_id, int) or image_id in file.images:
            image_id = file.last_image_id + 1
        file.last_image_id = max(file.last_image_id, image_id)
        name = image.relative_to(self.folder / split).as_posix()
        size = {"height": record["height"], "width": record["width"]}
        entries = filter(None, (self._entry(a, record, image) for a in record["annotations"]))
        lines = [
            "," * (number > 1) + "\n" + json.dumps({"id": number, "image_id": image_id, **entry})
            for number, entry in enumerate(entries, start=file.objects + 1)
        ]
        file.images[image_id] = {"id": image_id, "file_name": name, **size}
        file.objects += len(lines)
        file.stream.write("".join(lines))
        if regions := record.get("ignored"):
            self.cannot_hold("regions to ignore that have no class", image, objects=len(regions))

    def _entry(self, annotation: Annotation, record: Record, image: Path) -> dict[str, Any] | None:
        x0, y0, x1, y1 = annotation.get("stated_bbox") or annotation["bbox"]
        entry: dict[str, Any] = {
            "category_id": self.category_ids[annotation["category_id"]],
            "bbox": plain_numbers([x0, y0, x1 - x0, y1 - y0]),
            "iscrowd": annotation["iscrowd"],
        }
        if "segmentation" in annotation:
            entry["segmentation"] = self.segmentation(annotation, record, image)
            if not entry["segmentation"]:
                return None
        entry["area"] = annotation.get("area") or annotation_area(annotation)
        if "keypoints" in annotation:
            # detectron2 gives a pixel's centre, and COCO the pixel.
            points = np.reshape(annotation["keypoints"], (-1, 3)) - [0.5, 0.5, 0]
            points[points[:, 2] == 0] = 0
            entry["keypoints"] = [n for x, y, v in plain_numbers(points) for n in (x, y, round(v))]
            entry["num_keypoints"] = int(np.count_nonzero(points[:, 2]))
        return entry | ({"score": annotation["score"]} if "score" in annotation else {})

    def segmentation(self, annotation: Annotation, record: Record, image: Path) -> Any:
        if isinstance(annotation["segmentation"], list):
            return annotation["segmentation"]
        return [joined(part).ravel().tolist() for part in self.parts(annotation, record, image)]

    def finish(self) -> None:
        for file in list(self._files.values()) or [self._file("")]:
            with file.stream:
                images = ",\n".join(map(json.dumps, file.images.values()))
                file.stream.write(f'\n], "images": [\n{images}\n]}}\n')


class CocoRleWriter(CocoWriter):
    def segmentation(self, annotation: Annotation, record: Record, image: Path) -> Any:
        rle = to_rle(annotation["segmentation"], record["height"], record["width"])
        if not mask_util.area(rle):  # type: ignore[call-overload]
            self.leave_out_empty(image)
            return None
        return rle
