"""Selective search and region masks from OpenCV, cached by image content and settings."""

import contextlib
import hashlib
import itertools
import os
import threading
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pycocotools.mask as mask_util

from ...files import cache_folder, read_json
from ...masks.rle import Rle, damaged_rles, from_label_map, to_rle

__all__ = ["graph_regions", "listed_regions", "selective_search"]

_COLOUR_SPACES = (cv2.COLOR_BGR2HSV, cv2.COLOR_BGR2Lab)
_SEARCH_THRESHOLDS = (50, 100)
_MERGE_RULES = (("Color", "Texture", "Size", "Fill"), ("Texture", "Size", "Fill"))
_REGION_THRESHOLDS = (100, 200, 400, 800, 1600)
_MOST_REGIONS = 150


def _segmentation() -> Any:
    # A plain OpenCV that was installed over a contrib one leaves its modules behind, but empty.
    module = getattr(getattr(cv2, "ximgproc", None), "segmentation", None)
    if not hasattr(module, "createSelectiveSearchSegmentation"):
        raise ImportError(
            "Classic R-CNN needs OpenCV's contrib modules. conda-forge's OpenCV has them; with "
            "pip, uninstall every opencv-* package, then install opencv-contrib-python-headless"
        )
    return module


def _cache_file(bgr: np.ndarray, settings: tuple) -> Path:
    digest = hashlib.sha256(repr((bgr.shape, settings)).encode() + bgr.tobytes()).hexdigest()
    return cache_folder("proposals") / f"{digest}.npz"


def _cached(bgr: np.ndarray, settings: tuple, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """The cache only saves time, so one that cannot be read or written is passed over."""
    path = _cache_file(bgr, settings)
    with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):
        return np.load(path)["arr_0"]
    result = compute()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{os.getpid()}-{threading.get_ident()}.npz")
        np.savez_compressed(draft, result)
        draft.replace(path)
    return result


def _shrunk(bgr: np.ndarray, max_side: int) -> np.ndarray:
    factor = min(max_side / max(bgr.shape[:2]), 1)
    size = [max(round(side * factor), 1) for side in bgr.shape[1::-1]]
    return cv2.resize(bgr, size, interpolation=cv2.INTER_AREA)


def _hierarchies(bgr: np.ndarray, colour_space: int, threshold: int) -> np.ndarray:
    module = _segmentation()
    search = module.createSelectiveSearchSegmentation()
    search.addImage(cv2.cvtColor(bgr, colour_space))
    search.addGraphSegmentation(module.createGraphSegmentation(0.8, threshold, threshold))
    for rule in _MERGE_RULES:
        parts = (getattr(module, f"createSelectiveSearchSegmentationStrategy{n}")() for n in rule)
        search.addStrategy(module.createSelectiveSearchSegmentationStrategyMultiple(*parts))
    return np.reshape(search.process(), (-1, 4))


def selective_search(
    bgr: np.ndarray, *, topk: int = 2000, max_side: int = 500, min_side: int = 20
) -> np.ndarray:
    """(R, 4) boxes from the eight hierarchies of the original's fast mode.

    A larger image is searched at ``max_side``, and ``min_side`` holds at that size.
    """
    small = _shrunk(bgr, max_side)

    def search() -> np.ndarray:
        settings = itertools.product(_COLOUR_SPACES, _SEARCH_THRESHOLDS)
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            found = threads.map(lambda setting: _hierarchies(small, *setting), settings)
        # OpenCV's order varies from call to call, and this also sorts.
        return np.unique(np.concatenate(list(found)), axis=0).astype(np.int32)

    if min(small.shape[:2]) < max(min_side, 2):
        return np.zeros((0, 4), np.float32)
    boxes = _cached(small, ("boxes", _SEARCH_THRESHOLDS, _MERGE_RULES), search)
    boxes = boxes[boxes[:, 2:].min(1) >= min_side]
    boxes = boxes[np.argsort(boxes[:, 2] * boxes[:, 3], kind="stable")]
    # A cap thins out every size alike.
    boxes = boxes[np.linspace(len(boxes) - 1, 0, min(len(boxes), topk)).round().astype(int)]
    scale = np.tile(np.divide(bgr.shape[1::-1], small.shape[1::-1]), 2)
    return (np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]) * scale).astype(np.float32)


def graph_regions(bgr: np.ndarray, *, max_side: int = 500) -> list[Rle]:
    """The largest segments of graph segmentations at several scales: a stand-in for CPMC."""
    small = _shrunk(bgr, max_side)

    def segment() -> np.ndarray:
        make = _segmentation().createGraphSegmentation
        return np.stack([make(0.8, k, k // 2).processImage(small) for k in _REGION_THRESHOLDS])

    regions: dict[str, Any] = {}
    for labels in _cached(small, ("regions", _REGION_THRESHOLDS), segment):
        full = cv2.resize(labels, bgr.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        regions |= {rle["counts"]: rle for _, rle in from_label_map(full)}
    return sorted(regions.values(), key=lambda rle: -int(mask_util.area(rle)))[:_MOST_REGIONS]


def listed_regions(folder: str, image: str | None, size: tuple[int, int]) -> list[Rle]:
    """The masks in ``folder/IMAGE_STEM.json``, a list of COCO RLE."""
    if not image:
        raise ValueError("With MODEL.CLASSIC_RCNN.SEGMENTATION.REGIONS, an image must be a file")
    path = Path(folder, f"{Path(image).stem}.json")
    try:
        regions = [to_rle(rle, *size) for rle in read_json(path)]
        fitting = all(tuple(rle["size"]) == size for rle in regions)
    except (OSError, TypeError, KeyError) as error:
        raise ValueError(f"{path} must hold a list of RLE masks: {error}") from error
    if not fitting or len(damaged_rles(regions)):
        raise ValueError(f"{path} has masks that do not fit an image of {size[1]}×{size[0]}")
    return regions
