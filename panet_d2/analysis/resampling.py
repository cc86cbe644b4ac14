"""COCO's AP, or mIoU, on resampled validation sets, from detections that are matched only once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from ..data.dataset import Dataset
from ..engine.detections import Detection
from ..engine.pixel_scoring import pixel_counts, pixel_scores
from ..engine.scoring import match_detections

__all__ = ["Resampled", "bootstrap_weights", "resampled_scores"]

_RECALLS = torch.from_numpy(np.linspace(0, 1, 101))
_SIZES = ("s", "m", "l")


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
    matches = match_detections(dataset, detections, task, cap=cap, keep_matches=True)
    images, classes, table = len(dataset.records), len(dataset.classes), torch.from_numpy(weights)
    ap = np.full(
        (1 + len(_SIZES), classes, 10, weights.shape[1]), np.nan
    )  # size, class, IoU, resample
    curves = np.full((classes, 10, len(_RECALLS)), np.nan)
    for index in range(classes):
        present = {*matches.cocoGt.cat_img_map[index], *matches.cocoDt.cat_img_map[index]}
        for size in range(len(ap) if present else 0):
            first = (index * len(ap) + size) * images
            states = {
                image: matches._evalImgs_cpp[first + image].__getstate__()
                for image in sorted(present)
            }
            image_of, hit, ignored, objects = _ranked(states)
            total = torch.from_numpy(objects).float() @ table[list(states)]
            for threshold in range(10 if objects.any() else 0):
                counted = ~ignored[threshold]
                curve = _precision(image_of[counted], hit[threshold][counted], total, table)
                ap[size, index, threshold] = torch.where(total > 0, curve.mean(1), torch.nan)
                if size == 0:
                    curves[index, threshold] = curve[0]
    scores = {"AP": ap[0].mean(1), "AP50": ap[0, :, 0], "AP75": ap[0, :, 5]}
    scores |= {f"AP{name}": ap[size].mean(1) for size, name in enumerate(_SIZES, start=1)}
    scores |= {f"AP-{name}": ap[0, [index]].mean(1) for index, name in enumerate(dataset.classes)}
    return Resampled(
        {key: 100 * _mean_of_present(values) for key, values in scores.items()},
        {name: _mean_of_present(curves[:, at]).tolist() for name, at in (("0.5", 0), ("0.75", 5))},
    )


def _mean_of_present(values: np.ndarray) -> np.ndarray:
    return np.ma.masked_invalid(values).mean(0).filled(np.nan)


def _ranked(states: dict[int, tuple]) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """One class's detections by falling score: their images, and at each IoU, whether each is a
    match and whether it is ignored. Then each image's number of objects that count."""
    matched, _, scores, ignored_objects, ignored = zip(
        *(state[:5] for state in states.values()), strict=True
    )
    order = np.argsort(-np.concatenate(scores), kind="stable")
    image_of = np.repeat(list(states), [len(own) for own in scores])[order]
    hit, skipped = (
        np.hstack([np.reshape(own, (10, len(own) // 10)) for own in flags])[:, order] > 0
        for flags in (matched, ignored)
    )
    return image_of, hit, skipped, np.array([len(own) - sum(own) for own in ignored_objects])


def _precision(
    image_of: np.ndarray, hit: np.ndarray, total: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """(resamples, 101): interpolated precision. Only matches can raise it."""
    ends = np.flatnonzero(hit) + 1
    if not len(ends):
        return torch.zeros(len(total), len(_RECALLS), dtype=torch.float64)
    ranked = torch.from_numpy(image_of[: ends[-1]])
    starts = torch.from_numpy(np.concatenate([[0], ends[:-1]]))
    # Each bag is the detections from after one match up to the next.
    seen = F.embedding_bag(ranked, weights, starts, mode="sum").numpy().cumsum(0, dtype=float)
    found = weights.numpy()[image_of[ends - 1]].cumsum(0, dtype=float)
    precision = np.vstack([found / np.maximum(seen, 1), np.zeros(len(total))])
    np.maximum.accumulate(precision[::-1], axis=0, out=precision[::-1])
    recall = torch.from_numpy(found).T.contiguous() / total.double().clamp(min=1)[:, None]
    reached = torch.searchsorted(recall, _RECALLS.expand(len(total), -1).contiguous())
    return torch.from_numpy(precision).T.gather(1, reached)
