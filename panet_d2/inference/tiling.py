"""Detection on an image far larger than the model's, in overlapping tiles."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..masks.rle import crop, from_patch
from ..progress import progress_bar

__all__ = ["detect_in_tiles", "label_in_tiles"]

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


def _spans(length: int, size: int, overlap: float) -> list[tuple[int, int]]:
    """Tiles of full size, spread evenly from edge to edge."""
    if size < 32 or not 0.05 <= overlap <= 0.75:
        raise ValueError(
            f"TEST.TILE.SIZE is {size} and TEST.TILE.OVERLAP {overlap}; they must be at least 32, "
            "and from 0.05 to 0.75"
        )
    count = math.ceil(max(length - size, 0) / (size * (1 - overlap))) + 1
    starts = np.linspace(0, max(length - size, 0), count).round().astype(int).tolist()
    return [(start, min(start + size, length)) for start in starts]


def label_in_tiles(
    label: Callable[[np.ndarray], np.ndarray], image: np.ndarray, size: int, overlap: float
) -> np.ndarray:
    """The (H, W) label map, with each overlap shared down its middle."""

    def parts(length: int) -> list[tuple[slice, slice, slice]]:
        spans = _spans(length, size, overlap)
        cuts = [0, *((a[1] + b[0]) // 2 for a, b in itertools.pairwise(spans)), length]
        return [
            (slice(start, stop), slice(low - start, high - start), slice(low, high))
            for (start, stop), (low, high) in zip(spans, itertools.pairwise(cuts), strict=True)
        ]

    labels = np.empty(image.shape[:2], np.int16)
    tiles = list(itertools.product(*map(parts, labels.shape)))
    for rows, columns in progress_bar(tiles, "tiles", unit="tile"):
        seen, kept, place = zip(rows, columns, strict=True)
        labels[place] = label(image[seen])[kept]
    return labels


def detect_in_tiles(
    detect: Callable[[np.ndarray], list], image: np.ndarray, size: int, overlap: float
) -> list:
    """Run ``detect`` on each tile of an (H, W, 3) image, and give every object once."""
    height, width = image.shape[:2]
    rows, columns = _spans(height, size, overlap), _spans(width, size, overlap)
    tiles = [(x0, y0, x1, y1) for y0, y1 in rows for x0, x1 in columns]
    pieces: dict[Box, list[_Piece]] = {}
    neighbours: dict[Box, list[Box]] = defaultdict(list)
    for tile in progress_bar(tiles, "tiles", unit="tile"):
        x0, y0, x1, y1 = tile
        pieces[tile] = [p for d in detect(image[y0:y1, x0:x1]) if (p := _placed(d, tile)).mask.size]
        for other in itertools.takewhile(lambda t, top=y0: t[3] > top, reversed(pieces)):  # type: ignore[misc]
            if other != tile and other[0] < x1 and x0 < other[2]:
                neighbours[tile].append(other)
                neighbours[other].append(tile)
                _join(pieces[tile], pieces[other], _shared(tile, other))

    def clearance(box: Box, tile: Box) -> float:
        """How far a box stays from the tile's seams. The image's own edges are not seams."""
        gaps = box[0] - tile[0], box[1] - tile[1], tile[2] - box[2], tile[3] - box[3]
        seams = (
            gap
            for gap, edge, end in zip(gaps, tile, (0, 0, width, height), strict=True)
            if edge != end
        )
        return min(seams, default=math.inf)

    detections = []
    for piece in itertools.chain.from_iterable(pieces.values()):
        if piece is piece.group[0]:
            best = max(piece.group, key=lambda p: clearance(p.box, p.tile))
            room = clearance(best.box, best.tile)
            # A tile with a better view of the same place, which found nothing there, has the say.
            overruled = len(piece.group) == 1 and any(
                clearance(best.box, other) > max(room, _EDGE) for other in neighbours[best.tile]
            )
            if not overruled:
                detections.append(_merged([best] if room > _EDGE else piece.group, height, width))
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
        detection["keypoints"] = (
            (np.reshape(detection["keypoints"], (-1, 3)) + np.array([*tile[:2], 0]))
            .ravel()
            .tolist()
        )
    left, top = left + tile[0], top + tile[1]
    piece = _Piece(
        detection, (left, top, left + mask.shape[1], top + mask.shape[0]), mask, tile, []
    )
    piece.group.append(piece)
    return piece


def _overlaps(
    ours: list[_Piece], theirs: list[_Piece], area: Box
) -> Iterator[tuple[float, _Piece, _Piece]]:
    seen = [
        [(p, size) for p in own if (size := np.count_nonzero(p.within(area)))]
        for own in (ours, theirs)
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
