"""Reading a COCO results file. Each detection is used, counted in a warning, or an error."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pycocotools.mask as mask_util

from ..data.builder import MALFORMED, cause_of
from ..data.dataset import Dataset, Record
from ..data.panoptic_maps import segment_masks
from ..data.shapes import normal_polygons, normal_rle, own_id
from ..files import paused_gc, read_json
from ..inference.detections import Detection
from ..masks.rle import Rle, damaged_rles, from_edges, to_rle
from .result_names import classes_named, images_named

__all__ = ["read_results"]

logger = logging.getLogger(__name__)

_RLES_AT_ONCE = 256
_EXAMPLES = 5
_FARTHEST = 1e9  # pixels; beyond it, areas overflow


def read_results(path: Path, dataset: Dataset) -> list[list[Detection]]:
    """A list for each record. File and class names outrank ids.

    A name that the data lacks is another image or class, and its detections are left out with a
    warning. An id that it lacks means that the ids are not the data's, which is an error.
    """
    with paused_gc():
        entries = _entries(path)
        reader = _Reader(entries, dataset)
        for number, entry in enumerate(entries, start=1):
            try:
                reader.add(entry, number)
            except MALFORMED as error:
                raise ValueError(f"{path}, detection number {number}: {cause_of(error)}") from error
        try:
            reader.finish()
        except ValueError as error:
            raise ValueError(f"{path}, {error}") from error
    left_out = [
        f"{counts.total()} are of {kind} that it lacks ({_some(list(counts))})"
        for kind, counts in reader.left_out.items()
    ]
    account = f"Of the {len(entries)} detections in {path}, {' and '.join(left_out)}"
    if left_out and not reader.used:
        example = Path(*Path(dataset.records[0]["file_name"]).parts[-2:])
        raise ValueError(
            f"The results do not fit {dataset.source}. {account}. It has images such as {example}, "
            f"and the classes {_some(dataset.classes)}"
        )
    if left_out:
        logger.warning("Not all results fit %s. %s; those are left out", dataset.source, account)
    elif not entries:
        logger.warning("%s holds no detections", path)
    return reader.detections


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _EXAMPLES} more" * (len(names) > _EXAMPLES)
    return ", ".join(map(repr, names[:_EXAMPLES])) + more


def _entries(path: Path) -> list[dict]:
    """The file's detections. Where it lists its own images or classes, they get those names."""
    content = read_json(path)
    entries = content.get("annotations") if isinstance(content, dict) else content
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise ValueError(f"{path} is not a COCO results file, which is a list of detections")
    if not isinstance(content, dict):
        return entries
    try:
        if any("segments_info" in entry for entry in entries):
            entries = list(_panoptic_entries(entries, path.with_suffix("")))
        for listed, id_key, name_key, key in (
            ("images", "image_id", "file_name", "file_name"),
            ("categories", "category_id", "name", "category"),
        ):
            names = {own_id(item["id"]): item.get(name_key) for item in content.get(listed) or ()}
            for entry in entries if names else ():
                entry[key] = entry.get(key) or names.get(own_id(entry[id_key]))
    except MALFORMED as error:
        raise ValueError(f"{path} is not a COCO results file: {cause_of(error)}") from error
    return entries


def _panoptic_entries(images: list[dict], folder: Path) -> Iterator[dict]:
    """COCO's panoptic results have a PNG file an image, in a folder named as their JSON file."""
    for image in images:
        masks = segment_masks(folder / image["file_name"])
        for segment in image["segments_info"]:
            if segment["id"] not in masks:
                raise ValueError(f"segment {segment['id']} is not in {image['file_name']}")
            ids = {"image_id": image["image_id"], "category_id": segment["category_id"]}
            yield {**ids, "score": 1.0, "segmentation": masks.pop(segment["id"])}
        if masks:
            raise ValueError(f"{image['file_name']} has segments that are not listed: {[*masks]}")


class _Reader:
    def __init__(self, entries: list[dict], dataset: Dataset) -> None:
        self.dataset = dataset
        self.detections: list[list[Detection]] = [[] for _ in dataset.records]
        self.used: list[tuple[int, Detection]] = []  # with their numbers in the file
        self.left_out: dict[str, Counter] = defaultdict(Counter)
        files, classes = (
            {str(entry[key]) for entry in entries if entry.get(key) not in (None, "")}
            for key in ("file_name", "category")
        )
        self._by_name = images_named(files, dataset)
        self._by_id: dict[Any, list[int]] = defaultdict(list)
        for position, record in enumerate(dataset.records):
            self._by_id[record["image_id"]].append(position)
        self._classes = classes_named(classes, dataset)
        self._name_of: dict[int, str] = {}
        self._masks = dataset.semantic or any(entry.get("segmentation") for entry in entries)
        self._keypoints = any(entry.get("keypoints") for entry in entries)

    def add(self, entry: dict, number: int) -> None:
        position = self._image(entry)
        if position is None or (index := self._class(entry)) is None:
            return
        score = float(entry.get("score", 1) if self.dataset.semantic else entry["score"])
        if not math.isfinite(score):
            raise ValueError(f"its score is {score}")
        detection: Detection = {"class_index": index, "score": score, "bbox": []}
        if self._masks:
            detection["segmentation"] = _mask(entry, self.dataset.records[position])
        if self._keypoints:
            count = len(self.dataset.metadata.get("keypoint_names", ()))
            count = count or max(len(entry["keypoints"]) // 3, 1)
            detection["keypoints"] = _numbers(entry, "keypoints", 3 * count)
        if entry.get("bbox") or not (self._masks or self._keypoints):
            detection["bbox"] = _numbers(entry, "bbox", 4)
            if min(detection["bbox"][2:]) < 0:
                raise ValueError("its box has a negative size; a bbox is x, y, width, height")
        elif not self._masks:
            x, y = detection["keypoints"][0::3], detection["keypoints"][1::3]
            detection["bbox"] = [min(x), min(y), max(x) - min(x), max(y) - min(y)]
        self.detections[position].append(detection)
        self.used.append((number, detection))

    def _image(self, entry: dict) -> int | None:
        if entry.get("file_name") in (None, ""):
            image = f"image_id {entry['image_id']}"
            matching = self._by_id.get(own_id(entry["image_id"]), [])
        else:
            image = str(entry["file_name"])
            # A record stands for the first frame of its file alone.
            if image not in self._by_name or entry.get("frame"):
                self.left_out["images"][image] += 1
                return None
            matching = self._by_name[image]
        if len(matching) != 1:
            raise ValueError(f"{len(matching)} images of {self.dataset.source} match {image}")
        if image in self._by_name:
            first = self._name_of.setdefault(matching[0], image)
            if Path(first) != Path(image):
                raise ValueError(f"{first} and {image} match one image of {self.dataset.source}")
        return matching[0]

    def _class(self, entry: dict) -> int | None:
        if entry.get("category") not in (None, ""):
            name = str(entry["category"])
            if name in self._classes:
                return self._classes[name]
            if self.dataset.named:
                self.left_out["classes"][name] += 1
                return None
        if (index := self.dataset.category_ids.get(own_id(entry["category_id"]))) is None:
            raise ValueError(f"{self.dataset.source} has no category {entry['category_id']}")
        return index

    def finish(self) -> None:
        """Check the masks, which is far cheaper in batches, and only then measure them."""
        for first in range(0, len(self.used) * self._masks, _RLES_AT_ONCE):
            batch = self.used[first : first + _RLES_AT_ONCE]
            masks: list[Any] = [detection["segmentation"] for _, detection in batch]
            for index in damaged_rles(masks):
                raise ValueError(f"detection number {batch[index][0]}: damaged RLE")
            for (_, detection), box in zip(batch, mask_util.toBbox(masks).tolist(), strict=True):
                detection["bbox"] = detection["bbox"] or box


def _numbers(entry: dict, key: str, count: int) -> list[float]:
    values = [float(value) for value in entry[key]] if isinstance(entry[key], list) else []
    if len(values) != count or not all(abs(value) < _FARTHEST for value in values):
        raise ValueError(f"its {key} must be a list of {count} finite numbers of pixels")
    return values


def _mask(entry: dict, record: Record) -> Rle:
    size = record["height"], record["width"]
    if (mask := entry.get("segmentation")) is None:
        raise ValueError("it has no mask, and is scored with masks")
    if isinstance(mask, dict):
        return normal_rle(mask, *size)
    if not isinstance(mask, list):
        raise ValueError("its segmentation is neither RLE nor polygons")
    # An outline of fewer than three points encloses nothing, so leaving it out changes no score.
    polygons = normal_polygons(mask, *size, lambda _: None)[0] if mask else None
    return to_rle(polygons, *size) if polygons else from_edges(np.zeros(0, np.int64), *size)
