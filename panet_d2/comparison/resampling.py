"""COCO's AP, or mIoU, on resampled validation sets, from detections that are matched only once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from ..data.dataset import Dataset
from ..evaluation.matching import Matches, match_detections
from ..evaluation.pixels import pixel_counts, pixel_scores
from ..inference.detections import Detection
from .outcomes import outcomes_of

__all__ = ["Resampled", "bootstrap_weights", "resampled_scores"]

_RECALLS = np.linspace(0, 1, 101)
_SIZES = ("", "s", "m", "l")  # The first is every size.
_IOUS = 10
_CURVES = {"0.5": 0, "0.75": 5}  # The place of each among the IoUs.


@dataclass
class Resampled:
    scores: dict[str, np.ndarray]  # for each key of the results, a value for each resample
    precision: dict[str, list[float]]  # at 101 recalls, for IoU 0.5 and 0.75, on the first resample


def bootstrap_weights(images: int, resamples: int, seed: int = 0) -> np.ndarray:
    """(images, 1 + resamples): how often each image is drawn. Column 0 is the set itself."""
    drawn = np.random.default_rng(seed).multinomial(images, np.full(images, 1 / images), resamples)
    return np.vstack([np.ones(images), drawn]).T.astype(np.float32, order="C")


def resampled_scores(
    dataset: Dataset,
    detections: Sequence[Sequence[Detection]],
    task: str,
    weights: np.ndarray,
    cap: int = 0,
) -> Resampled:
    """``task`` is "bbox", "segm", "boundary" or "sem_seg". ``weights`` has a row an image."""
    if task == "sem_seg":
        totals = np.tensordot(weights.T, pixel_counts(dataset, detections), 1)
        return Resampled(pixel_scores(totals, dataset.classes), {})
    names = ["AP", "AP50", "AP75", *(f"AP{size}" for size in _SIZES[1:])]
    frequency = dataset.metadata["class_frequency"] if dataset.benchmark == "lvis" else None
    names += ["APr", "APc", "APf"] if frequency else []
    names += [f"AP-{name}" for name in dataset.classes]
    # Under each key, a row of resamples for each class that has such objects.
    rows: dict[str, list[np.ndarray]] = {name: [] for name in names}
    curves: dict[str, list[np.ndarray]] = {name: [] for name in _CURVES}
    for matches in match_detections(dataset, detections, task, cap=cap, keep_matches=True):
        for index, size, ranking in _rankings(matches):
            ap = ranking.average_precisions(weights)
            rows[f"AP{size}"].append(mean := ap.mean(0))
            if size:
                continue
            rows["AP50"].append(ap[0].copy())
            rows["AP75"].append(ap[5].copy())
            rows[f"AP-{dataset.classes[index]}"].append(mean)
            if frequency:
                rows[f"AP{frequency[index]}"].append(mean)
            for name, at in _CURVES.items():
                curves[name].append(ranking.curve(at))
    absent = np.full(weights.shape[1], np.nan)
    return Resampled(
        {
            name: 100 * _mean_of_present(by_class) if by_class else absent
            for name, by_class in rows.items()
        },
        {
            name: _mean_of_present(by_class or [_RECALLS * np.nan]).tolist()
            for name, by_class in curves.items()
        },
    )


def _mean_of_present(rows: list[np.ndarray]) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.nansum(rows, 0) / np.isfinite(rows).sum(0)


@dataclass
class _Ranking:
    """The D detections of one class by falling score, judged against its objects of one size."""

    image_of: np.ndarray  # (D,)
    hit: np.ndarray  # (IoUs, D)
    counted: np.ndarray  # (IoUs, D); the others are ignored
    image_of_object: np.ndarray

    def average_precisions(self, weights: np.ndarray) -> np.ndarray:
        """(IoUs, resamples); NaN for a resample that has none of the objects."""
        total = weights[self.image_of_object].sum(0, dtype=float)
        ap = np.zeros((_IOUS, len(total)))
        # Where objects are few, neighbouring IoUs often have the same outcome.
        same = (self.hit[1:] == self.hit[:-1]) & (self.counted[1:] == self.counted[:-1])
        repeated = [False, *same.all(1)]
        for at in np.flatnonzero((self.hit & self.counted).any(1)).tolist():
            if repeated[at]:
                ap[at] = ap[at - 1]
                continue
            precision, found = self._at_matches(at, weights)
            # Each match stands for the recall points that it is the first to reach.
            points = _points_reached(found / np.maximum(total, 1))
            reached = np.einsum("mr,mr->r", precision, points)
            reached -= np.einsum("mr,mr->r", precision[1:], points[:-1])
            ap[at] = reached / len(_RECALLS)
        ap[:, total == 0] = np.nan
        return ap

    def curve(self, at: int) -> np.ndarray:
        """The precision at each recall point, on the set itself."""
        hit = self.hit[at][self.counted[at]]
        found = np.arange(1, hit.sum() + 1)
        precision = np.append(found / (np.flatnonzero(hit) + 1), 0)
        best = np.maximum.accumulate(precision[::-1])[::-1]
        return best[np.searchsorted(found / len(self.image_of_object), _RECALLS)]

    def _at_matches(self, at: int, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each (matches, resamples): the interpolated precision, and the objects found so far."""
        image_of = self.image_of[self.counted[at]]
        ends = np.flatnonzero(self.hit[at][self.counted[at]]) + 1
        # Each bag is the detections from after one match up to the next.
        bags = image_of[: ends[-1]], weights, np.concatenate([[0], ends[:-1]])
        ranked, table, starts = map(torch.from_numpy, bags)
        seen = F.embedding_bag(ranked, table, starts, mode="sum").numpy()
        found = weights[image_of[ends - 1]]
        # Row by row, since numpy accumulates along a first axis several times more slowly.
        for row in range(1, len(ends)):
            seen[row] += seen[row - 1]
            found[row] += found[row - 1]
        found = found.astype(float)
        precision = found / np.maximum(seen, 1)
        for row in range(len(ends) - 1, 0, -1):
            np.maximum(precision[row - 1], precision[row], out=precision[row - 1])
        return precision, found


def _points_reached(recall: np.ndarray) -> np.ndarray:
    """How many of the recall points are at most this. They are not exact hundredths."""
    points = np.rint(recall * 100)
    points += points * _RECALLS[1] <= recall
    return points


def _rankings(matches: Matches) -> Iterator[tuple[int, str, _Ranking]]:
    """For each class and each size of which it has objects."""
    for place, (index, images) in enumerate(matches.images.items()):
        for number, size in enumerate(_SIZES):
            outcomes = outcomes_of(matches, place, number)
            matched, scores, ignored_objects, ignored = zip(*outcomes, strict=True)
            objects = [len(of_image) - sum(of_image) for of_image in ignored_objects]
            if not any(objects):
                continue
            order = np.argsort(-np.concatenate(scores), kind="stable")
            image_of = np.repeat(images, [len(of_image) for of_image in scores])[order]
            hit, skipped = _joined(matched)[:, order], _joined(ignored)[:, order]
            yield index, size, _Ranking(image_of, hit, ~skipped, np.repeat(images, objects))


def _joined(flags: Sequence) -> np.ndarray:
    """(IoUs, D), from each image's flags."""
    return np.hstack([np.fromiter(of_image, bool).reshape(_IOUS, -1) for of_image in flags])
