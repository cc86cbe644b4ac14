"""Cutting a large image into overlapping tiles, and joining what was found in them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..masks.rle import crop, from_patch, paint
from .detections import Detection, class_areas

__all__ = ["Box", "JoinedAreas", "JoinedObjects", "tiles_of"]

Box = tuple[int, int, int, int]
_SAME_OBJECT = 0.5  # IoU, over the area that both tiles see
_EDGE = 3  # An object this near a seam, in pixels, may go on beyond it.


@dataclass(eq=False, slots=True)
class _Piece:
    """What one tile saw of an object, in the whole image's coordinates."""

    detection: Any
    box: Box
    mask: np.ndarray
    tile: Box
    group: list["_Piece"]

    def within(self, area: Box) -> np.ndarray:
        x0, y0, x1, y1 = _shared(self.box, area)
        return self.mask[y0 - self.box[1] : y1 - self.box[1], x0 - self.box[0] : x1 - self.box[0]]


def _shared(a: Box, b: Box) -> Box:
    x0, y0 = max(a[0], b[0]), max(a[1], b[1])
    return x0, y0, max(min(a[2], b[2]), x0), max(min(a[3], b[3]), y0)


def tiles_of(shape: Sequence[int], size: int, overlap: float) -> list[Box]:
    """Tiles of full size, spread evenly from edge to edge, row by row. Size 0 is the whole."""
    if not size:
        return [(0, 0, shape[1], shape[0])]
    if size < 32 or not 0.05 <= overlap <= 0.75:
        raise ValueError(
            f"TEST.TILE.SIZE is {size} and TEST.TILE.OVERLAP {overlap}; they must be at least 32, "
            "and from 0.05 to 0.75"
        )

    def spans(length: int) -> list[tuple[int, int]]:
        count = math.ceil(max(length - size, 0) / (size * (1 - overlap))) + 1
        starts = np.linspace(0, max(length - size, 0), count).round().astype(int).tolist()
        return [(start, min(start + size, length)) for start in starts]

    return [(x0, y0, x1, y1) for y0, y1 in spans(shape[0]) for x0, x1 in spans(shape[1])]


class JoinedAreas:
    """A semantic model's tiles, added row by row. Each overlap is shared down its middle."""

    def __init__(self, tiles: list[Box]) -> None:
        self._labels = np.empty(tiles[-1][:1:-1], np.int16)
        # For each axis: by where a tile starts, how much of its start the tile before it keeps.
        self._margins = [
            {after[0]: (before[1] - after[0]) // 2 for before, after in itertools.pairwise(spans)}
            for spans in (sorted({tile[axis::2] for tile in tiles}) for axis in (0, 1))
        ]

    def add(self, tile: Box, areas: list[Detection]) -> None:
        x0, y0, x1, y1 = tile
        left, top = self._margins[0].get(x0, 0), self._margins[1].get(y0, 0)
        masks = ((area["class_index"], area["segmentation"]) for area in areas)
        labels = paint(np.zeros((y1 - y0, x1 - x0), np.int16), masks)
        self._labels[y0 + top : y1, x0 + left : x1] = labels[top:, left:]

    def detections(self) -> list[Detection]:
        return class_areas(self._labels)


class JoinedObjects:
    """The objects in an image's tiles, added row by row, with every object given once."""

    def __init__(self, tiles: list[Box]) -> None:
        self._width, self._height = tiles[-1][2:]
        self._pieces: dict[Box, list[_Piece]] = {}
        self._neighbours: dict[Box, list[Box]] = defaultdict(list)

    def add(self, tile: Box, detections: list[Detection]) -> None:
        placed = (_placed(detection, tile) for detection in detections)
        pieces = [piece for piece in placed if piece.mask.size]
        for other in reversed(self._pieces):
            if other[3] <= tile[1]:  # It lies wholly above, as do all before it.
                break
            if other[0] < tile[2] and tile[0] < other[2]:
                self._neighbours[tile].append(other)
                self._neighbours[other].append(tile)
                _join(pieces, self._pieces[other], _shared(tile, other))
        self._pieces[tile] = pieces

    def _clearance(self, box: Box, tile: Box) -> float:
        """How far a box stays from the tile's seams. The image's own edges are not seams."""
        gaps = box[0] - tile[0], box[1] - tile[1], tile[2] - box[2], tile[3] - box[3]
        sides = zip(gaps, tile, (0, 0, self._width, self._height), strict=True)
        return min((gap for gap, edge, end in sides if edge != end), default=math.inf)

    def detections(self) -> list[Detection]:
        detections = []
        for piece in itertools.chain.from_iterable(self._pieces.values()):
            if piece is not piece.group[0]:
                continue
            best = max(piece.group, key=lambda p: self._clearance(p.box, p.tile))
            room = self._clearance(best.box, best.tile)
            # A tile with a better view of the same place, which found nothing there, has the say.
            overruled = len(piece.group) == 1 and any(
                self._clearance(best.box, other) > max(room, _EDGE)
                for other in self._neighbours[best.tile]
            )
            if not overruled:
                parts = [best] if room > _EDGE else piece.group
                detections.append(_merged(parts, self._height, self._width))
        return sorted(detections, key=lambda detection: -detection["score"])


def _placed(detection: Any, tile: Box) -> _Piece:
    x, y, width, height = detection["bbox"]
    if "segmentation" in detection:
        mask, left, top = crop(detection["segmentation"])
    else:
        left, top = int(x), int(y)
        mask = np.broadcast_to(True, (math.ceil(y + height) - top, math.ceil(x + width) - left))
    detection["bbox"] = [x + tile[0], y + tile[1], width, height]
    if "keypoints" in detection:
        points = np.reshape(detection["keypoints"], (-1, 3))
        detection["keypoints"] = np.add(points, [tile[0], tile[1], 0]).ravel().tolist()
    left, top = left + tile[0], top + tile[1]
    box = left, top, left + mask.shape[1], top + mask.shape[0]
    piece = _Piece(detection, box, mask, tile, [])
    piece.group.append(piece)
    return piece


def _overlaps(
    ours: list[_Piece], theirs: list[_Piece], area: Box
) -> Iterator[tuple[float, _Piece, _Piece]]:
    seen = [
        [(p, size) for p in side if (size := np.count_nonzero(p.within(area)))]
        for side in (ours, theirs)
    ]
    for (a, size_a), (b, size_b) in itertools.product(*seen):
        touching = (
            a.box[0] < b.box[2]
            and b.box[0] < a.box[2]
            and a.box[1] < b.box[3]
            and b.box[1] < a.box[3]
        )
        if touching and a.detection["class_index"] == b.detection["class_index"]:
            both = np.count_nonzero(a.within(b.box) & b.within(a.box))
            yield both / (size_a + size_b - both), a, b


def _join(ours: list[_Piece], theirs: list[_Piece], area: Box) -> None:
    """Group two tiles' pieces of the same objects. A group never has two pieces of one tile."""
    pairs = [pair for pair in _overlaps(ours, theirs, area) if pair[0] >= _SAME_OBJECT]
    pairs.sort(key=lambda pair: -pair[0] * pair[1].detection["score"] * pair[2].detection["score"])
    for _, a, b in pairs:
        if {piece.tile for piece in a.group}.isdisjoint(piece.tile for piece in b.group):
            group = b.group + a.group
            for piece in group:
                piece.group = group


def _merged(pieces: list[_Piece], height: int, width: int) -> Any:
    areas = [np.count_nonzero(piece.mask) + 1 for piece in pieces]
    detection = dict(pieces[int(np.argmax(areas))].detection)
    if len(pieces) > 1:
        boxes = np.array([piece.detection["bbox"] for piece in pieces])
        low, high = boxes[:, :2].min(0), (boxes[:, :2] + boxes[:, 2:]).max(0)
        detection["bbox"] = [*low.tolist(), *(high - low).tolist()]
        detection["score"] = float(
            np.average([p.detection["score"] for p in pieces], weights=areas)
        )
    if "segmentation" in detection:
        x0, y0, x1, y1 = zip(*(piece.box for piece in pieces), strict=True)
        left, top = min(x0), min(y0)
        union = np.zeros((max(y1) - top, max(x1) - left), bool)
        for piece in pieces:
            x, y, right, bottom = piece.box
            union[y - top : bottom - top, x - left : right - left] |= piece.mask
        detection["segmentation"] = from_patch(union, left, top, height, width)
    return detection
