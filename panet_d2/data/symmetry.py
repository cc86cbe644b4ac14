"""Whether mirroring or turning a set's images would change its labels, judged from the data.

Each sampled object is described in three ways: by its pixels, its mask and its place. A change of
the image is harmless if the changed objects still find their nearest neighbours, in other images,
among their own class as often as the unchanged ones do.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import cv2
import numpy as np

from ..masks.rle import crop, to_rle
from .channels import as_picture
from .dataset import Annotation, Dataset, Record
from .images import read_record_image
from .sides import mirrored_names

__all__ = ["Symmetry"]

_SIDE = 12
_MOST_IMAGES = 300
_MOST_OBJECTS = 2000
_WANTED, _FEWEST = 80, 10  # objects of a class
_PER_IMAGE = 2
_LEAST_SHARE = 0.2  # A smaller shift among the neighbours is no sign of anything.
_DEVIATIONS = 2.5

Change = Callable[[np.ndarray], np.ndarray]  # of grids, (objects, side, side, channels)


def _mirror(grids: np.ndarray) -> np.ndarray:
    return grids[:, :, ::-1]


def _turn(quarters: int) -> Change:
    return lambda grids: np.rot90(grids, quarters, (1, 2))


def _shrunk(pixels: np.ndarray) -> np.ndarray:
    small = cv2.resize(pixels, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    return np.atleast_3d(small).astype(np.float32)


def _spot(x: float, y: float) -> np.ndarray:
    """A place from 0 to 1, as a grid that can be mirrored and turned like any other."""
    cells = (np.arange(_SIDE) + 0.5) / _SIDE
    return np.exp(-((cells - x) ** 2 + (cells[:, None] - y) ** 2) / 0.08)[..., None]


def _describe(picture: np.ndarray, record: Record, annotation: Annotation) -> list[np.ndarray]:
    x0, y0, x1, y1 = box = np.array(annotation["bbox"])
    centre, size = (box[:2] + box[2:]) / 2, np.array([record["width"], record["height"]])
    margin = (box[2:] - box[:2]) / 4 + 1
    left, top = np.rint(box[:2] - margin).clip(0).astype(int)
    right, bottom = np.rint(box[2:] + margin).astype(int)
    pixels = _shrunk(picture[top:bottom, left:right])
    pixels = (pixels - pixels.mean()) / (pixels.std() + 8)

    mask = np.ones((math.ceil(y1 - y0), math.ceil(x1 - x0)), bool)
    if "segmentation" in annotation:
        drawn = crop(to_rle(annotation["segmentation"], record["height"], record["width"]))[0]
        mask = drawn if drawn.size else mask
    gaps = [((max(mask.shape) - side) // 2,) * 2 for side in mask.shape]
    shape = _shrunk(np.pad(mask, gaps).view(np.uint8) * np.uint8(255))

    # In the image, and among its objects: a left hand may be anywhere, but left of the body.
    boxes = np.array([other["bbox"] for other in record["annotations"]])
    low, high = boxes[:, :2].min(0), boxes[:, 2:].max(0)
    place = np.concatenate([_spot(*centre / size), _spot(*(centre - low) / (high - low))], 2)
    return [pixels, shape, place]


def _clear_excess(more: np.ndarray, less: np.ndarray) -> bool:
    """Whether, of these objects' two outcomes, the first is clearly the more common."""
    excess, differing = int(more.sum()) - int(less.sum()), int((more != less).sum())
    return excess > max(_LEAST_SHARE * len(more), _DEVIATIONS * math.sqrt(differing))


class Symmetry:
    """Reads a sample of a set's objects, spread over its classes and images."""

    def __init__(self, dataset: Dataset) -> None:
        self.names = dataset.classes
        present = Counter(annotation["category_id"] for annotation in dataset.objects())
        wanted = max(min(_WANTED, _MOST_OBJECTS // len(present)), _FEWEST)
        taken: Counter = Counter()
        described: list[list[np.ndarray]] = []
        classes: list[int] = []
        images: list[int] = []
        generator = np.random.default_rng(0)
        for number in generator.permutation(len(dataset.records)).tolist():
            record, here = dataset.records[number], Counter[int]()
            limit = wanted if len(set(images)) < _MOST_IMAGES else _FEWEST
            chosen = []
            for place in generator.permutation(len(record["annotations"])).tolist():
                annotation = record["annotations"][place]
                index = annotation["category_id"]
                if not annotation["iscrowd"] and taken[index] < limit and here[index] < _PER_IMAGE:
                    chosen.append(annotation)
                    taken[index] += 1
                    here[index] += 1
            if chosen:
                picture = as_picture(read_record_image(record))
                described += [_describe(picture, record, annotation) for annotation in chosen]
                classes += [annotation["category_id"] for annotation in chosen]
                images += [number] * len(chosen)
            if all(taken[index] >= limit for index in present):
                break
        self.views = [np.stack(grids) for grids in zip(*described, strict=True)]
        self.classes, self.same_image = np.array(classes), np.equal.outer(images, images)
        self.too_rare = [self.names[index] for index in present if taken[index] < _FEWEST]

    def _distances(self, changed: np.ndarray, grids: np.ndarray) -> np.ndarray:
        first, second = (g.reshape(len(g), -1).astype(np.float64) for g in (changed, grids))
        squares = (first**2).sum(1)[:, None] + (second**2).sum(1) - 2 * first @ second.T
        return np.where(self.same_image, np.inf, squares.round(6))

    def _confused(self, change: Change, becomes: Sequence[int]) -> list[str]:
        """The classes whose changed objects stop looking like the class that they would become."""
        confused, changed = set(), np.array(becomes)[self.classes]
        for grids in self.views:
            before, after = (
                self.classes[self._distances(shown, grids).argmin(1)]
                for shown in (grids, change(grids))
            )
            for index in np.unique(self.classes):
                # A pair is judged as one, so that a bias towards either of the two cancels.
                of_pair = np.isin(self.classes, (index, becomes[index]))
                if _clear_excess((before == self.classes)[of_pair], (after == changed)[of_pair]):
                    confused.add(self.names[index])
        return sorted(confused)

    def _objection(self, change: Change, becomes: Sequence[int]) -> str | None:
        if len(set(self.classes)) == 1:
            return None
        if self.too_rare:
            return f"there are too few examples to tell for {', '.join(self.too_rare[:5])}"
        confused = self._confused(change, becomes)
        return f"it would change how {', '.join(confused[:5])} looks or lies" if confused else None

    def against_mirroring(self) -> str | None:
        """Why mirroring is not shown to be harmless, once paired names are swapped; or None."""
        return self._objection(_mirror, mirrored_names(self.names))

    def has_no_up(self) -> bool:
        """Whether turned objects are as usual as unturned ones, and keep their classes."""
        if self.too_rare:
            return False
        for change in map(_turn, (1, 2)):
            for grids in self.views:
                unturned, turned = (
                    self._distances(grids, others).min(1) for others in (grids, change(grids))
                )
                if _clear_excess(unturned < turned, turned < unturned):
                    return False
            if self._objection(change, range(len(self.names))):
                return False
        return True
