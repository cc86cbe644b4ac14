"""From a mask to polygons that give the same mask again."""

from typing import Any

import cv2
import numpy as np
import pycocotools.mask as mask_util
import shapely

from ...masks.rle import Rle, crop, to_rle

__all__ = ["Part", "as_geometry", "is_faithful", "joined", "parts_of", "trace"]

Part = list[np.ndarray]  # A connected piece: its outline and then its holes, each (points, 2).

# Fewer points are easier to correct, so an outline is simplified as far as this IoU allows.
_LEAST_IOU = 0.99
_TOLERANCES = (1.0, 0.6)  # in pixels
# Simplifying moves about this many pixels, for each pixel of outline and of tolerance, or more.
_LEAST_MOVED = 0.04


def parts_of(segmentation: Any, height: int, width: int) -> list[Part]:
    """Polygons stay as they were drawn, and RLE is traced."""
    if isinstance(segmentation, dict):
        return trace(to_rle(segmentation, height, width))
    return [[np.reshape(polygon, (-1, 2)).astype(float)] for polygon in segmentation]


def trace(rle: Rle) -> list[Part]:
    """Outlines that touch neither themselves nor each other. An empty mask has none."""
    patch, left, top = crop(rle)
    if not patch.size:
        return []
    exact = _exact_parts(patch, left, top)
    geometry = as_geometry(exact)
    for tolerance in _TOLERANCES:
        if geometry.length * tolerance * _LEAST_MOVED > (1 - _LEAST_IOU) * geometry.area:
            continue
        simpler = [
            [shapely.get_coordinates(ring)[:-1] for ring in shapely.get_rings(polygon)]
            for polygon in shapely.get_parts(geometry.simplify(tolerance))
        ]
        if is_faithful(list(map(joined, simpler)), rle):
            return simpler if as_geometry(simpler).is_valid else exact
    return exact


def is_faithful(outlines: list[np.ndarray], rle: Rle) -> bool:
    drawn = to_rle([outline.ravel().tolist() for outline in outlines], *rle["size"])
    return mask_util.iou([drawn], [rle], [0])[0, 0] >= _LEAST_IOU  # type: ignore[list-item]


def _exact_parts(patch: np.ndarray, left: int, top: int) -> list[Part]:
    # OpenCV's contours run through the centres of the outermost pixels, which loses half a pixel
    # all round. At twice the size, each such centre is next to one corner of the real pixels.
    doubled = patch.view(np.uint8).repeat(2, 0).repeat(2, 1)
    contours, tree = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)
    rings = [
        _through_edges((contour[:, 0] + 1) // 2) + np.array([left, top]) for contour in contours
    ]
    parents = tree[0, :, 3].tolist()
    parts = {index: [rings[index]] for index, parent in enumerate(parents) if parent < 0}
    for ring, parent in zip(rings, parents, strict=True):
        if parent >= 0:
            parts[parent].append(ring)
    return list(parts.values())


def _through_edges(corners: np.ndarray) -> np.ndarray:
    """The ring through the middles of the pixels' edges, with only the points where it turns."""
    following = np.concatenate([corners[1:], corners[:1]])
    points = (corners + following)[(corners != following).any(1)] / 2
    steps = np.diff(np.concatenate([points[-1:], points, points[:1]]), axis=0)
    return points[(steps[1:] != steps[:-1]).any(1)]


def as_geometry(parts: list[Part]) -> shapely.MultiPolygon:
    return shapely.multipolygons(
        [
            shapely.polygons(part[0], list(map(shapely.linearrings, part[1:])) or None)
            for part in parts
        ]
    )


def joined(rings: list[np.ndarray]) -> np.ndarray:
    """One outline for several rings: it goes out to each further ring and back on the same line.

    That line has no width, so a ring inside the first is a hole and one outside is another part.
    """
    first, detours = rings[0], []
    for ring in rings[1:]:
        start = _nearest(first, ring.mean(0))
        entry = _nearest(ring, first[start])
        detours.append((start, [ring[entry:], ring[: entry + 1]]))
    pieces, done = [], 0
    for start, detour in sorted(detours, key=lambda pair: pair[0]):
        pieces += [first[done : start + 1], *detour]
        done = start
    return np.concatenate([*pieces, first[done:]])


def _nearest(points: np.ndarray, target: np.ndarray) -> int:
    return int(np.square(points - target).sum(1).argmin())
