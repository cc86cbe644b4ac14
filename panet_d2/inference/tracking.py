"""Following objects from frame to frame, by their boxes' motion.

The method is that of ByteTrack (Zhang et al., 2022): a Kalman filter for each track, and weak
detections that keep a track going but never start one.
"""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pycocotools.mask as mask_util

from ..data.inputs import Frame
from .detections import Detection
from .pipeline import Result

__all__ = ["TrackTable", "tracked"]

_CONFIRMED_AFTER = 3  # frames in a row, so that a passing false detection is no object
_MEMORY = 30  # frames, or a second if that is more, for which an unseen object keeps its id
_LEAST_OVERLAP, _LEAST_WEAK_OVERLAP = 0.1, 0.5
_OTHER_CLASS = 0.6  # A model may waver between classes, so they only weigh on a match.
_HIDDEN = 0.85  # What is seen is more likely the object in front than one that went behind it.
# Standard deviations, as shares of an object's size.
_JITTER, _ACCELERATION, _FIRST_SPEED = 0.05, 0.05, 0.5


class _Track:
    """A centre that moves at a steady speed, and a size that changes slowly."""

    def __init__(self, detection: Detection) -> None:
        corner, self.size = np.reshape(detection["bbox"], (2, 2))
        self.state = np.array([corner + self.size / 2, [0, 0]])  # the centre, and the speed
        self.doubt = np.diag([_JITTER, _FIRST_SPEED]) ** 2  # their covariance, on either axis
        self.class_index, self.unseen = detection["class_index"], 0
        self.id, self.early = 0, [detection]  # It has no id until it is confirmed.

    @property
    def box(self) -> np.ndarray:
        return np.concatenate([self.state[0] - self.size / 2, self.size])

    def advance(self) -> None:
        step = np.array([[1, 1], [0, 1]])
        self.state = step @ self.state
        noise = _ACCELERATION**2 * np.array([[0.25, 0.5], [0.5, 1]])
        self.doubt = step @ self.doubt @ step.T + noise
        self.unseen += 1

    def correct(self, detection: Detection) -> None:
        corner, size = np.reshape(detection["bbox"], (2, 2))
        # A box that has changed size is partly hidden, or holds two objects: its centre says less.
        change = np.abs(size - self.size).max() / (self.size.max() + 1)
        gain = self.doubt[0] / (self.doubt[0, 0] + (_JITTER + change) ** 2)
        self.state = self.state + np.outer(gain, corner + size / 2 - self.state[0])
        self.doubt = self.doubt - np.outer(gain, self.doubt[0])
        self.size = self.size + (size - self.size) * 0.2
        self.class_index, self.unseen = detection["class_index"], 0


def _widened(boxes: Sequence, margin: float) -> np.ndarray:
    corners, sizes = np.split(np.array(boxes, float), 2, axis=1)
    return np.hstack([corners - margin * sizes, (1 + 2 * margin) * sizes])


def _pair_up(
    tracks: list[_Track], detections: list[Detection], margin: float, least: float
) -> list[tuple[_Track, Detection]]:
    """The best pairs by the IoU of boxes widened by ``margin``. They are taken from both lists."""
    from scipy.optimize import linear_sum_assignment  # It is slow to import, and seldom needed.

    if not (tracks and detections):
        return []
    ours = _widened([track.box for track in tracks], margin)
    theirs = _widened([detection["bbox"] for detection in detections], margin)
    overlaps = mask_util.iou(ours, theirs, [False] * len(theirs))  # type: ignore[call-overload]
    same = np.equal.outer([t.class_index for t in tracks], [d["class_index"] for d in detections])
    overlaps *= np.where(same, 1, _OTHER_CLASS)
    overlaps[overlaps < least] = 0
    overlaps[[track.unseen > 1 for track in tracks]] *= _HIDDEN
    rows, columns = linear_sum_assignment(overlaps, maximize=True)
    matched = overlaps[rows, columns] > 0
    pairs = [
        (tracks[r], detections[c]) for r, c in zip(rows[matched], columns[matched], strict=True)
    ]
    tracks[:] = [tracks[r] for r in np.setdiff1d(np.arange(len(tracks)), rows[matched])]
    detections[:] = [detections[c] for c in np.setdiff1d(np.arange(len(theirs)), columns[matched])]
    return pairs


class _Tracker:
    """For one sequence. It writes ``"track"`` into the detections, also those of past frames."""

    def __init__(self, thresholds: Sequence[float], ids: Iterator[int]) -> None:
        self._thresholds, self._ids = thresholds, ids
        self._tracks: list[_Track] = []
        self._frames = 0

    def add(self, detections: list[Detection], rate: float) -> None:
        strong: list[Detection] = []
        weak: list[Detection] = []
        for d in detections:
            (strong if d["score"] >= self._thresholds[d["class_index"]] else weak).append(d)
        for track in self._tracks:
            track.advance()
        known = [track for track in self._tracks if track.id]
        new = [track for track in self._tracks if not track.id]
        pairs = _pair_up(known, strong, 0.25, _LEAST_OVERLAP)
        # A new track's speed is unknown, so it looks further.
        pairs += _pair_up(new, strong, 1.0, _LEAST_OVERLAP)
        pairs += _pair_up([t for t in known if t.unseen == 1], weak, 0, _LEAST_WEAK_OVERLAP)
        for track, detection in pairs:
            track.correct(detection)
            if track.id:
                detection["track"] = track.id
            else:
                track.early.append(detection)
        memory = max(_MEMORY, rate)
        self._tracks = [t for t in self._tracks if t.unseen <= (memory if t.id else 0)]
        self._tracks += map(_Track, strong)
        self._frames += 1
        self._confirm(_CONFIRMED_AFTER)

    def finish(self) -> None:
        """In a sequence too short to confirm anything, the objects in all of its frames count."""
        self._confirm(self._frames)

    def _confirm(self, frames: int) -> None:
        for track in self._tracks:
            if len(track.early) >= frames:
                track.id = next(self._ids)
                while track.early:
                    track.early.pop()["track"] = track.id


def tracked(results: Iterable[Result], thresholds: Sequence[float]) -> Iterator[Result]:
    """The results, two frames later, with a ``"track"`` in each detection that belongs to one.

    No id is used twice, even in another sequence.
    """
    ids = itertools.count(1)
    for _, sequence in itertools.groupby(results, lambda result: result.frame.sequence):
        tracker = _Tracker(thresholds, ids)
        waiting: deque[Result] = deque()
        for result in sequence:
            tracker.add(result.detections, result.frame.rate)
            waiting.append(result)
            if len(waiting) == _CONFIRMED_AFTER:
                yield waiting.popleft()
        tracker.finish()
        yield from waiting


@dataclass
class _Sightings:
    first: Frame
    last: Frame
    class_index: int  # the one that it was most often taken for
    votes: Counter = field(default_factory=Counter)


class TrackTable:
    """The distinct objects so far.

    Attributes:
        counts: how many there are of each class index.
    """

    def __init__(self) -> None:
        self.tracks: dict[int, _Sightings] = {}
        self.counts: Counter = Counter()

    def add(self, frame: Frame, objects: Iterable[Detection]) -> None:
        place = Frame(frame.source, number=frame.number)  # without its pixels
        for detection in (d for d in objects if "track" in d):
            index = detection["class_index"]
            if not (seen := self.tracks.get(detection["track"])):
                seen = self.tracks[detection["track"]] = _Sightings(place, place, index)
                self.counts[index] += 1
            seen.last = place
            seen.votes[index] += 1
            if seen.votes[index] > seen.votes[seen.class_index]:
                self.counts.update({seen.class_index: -1, index: 1})
                seen.class_index = index

    def named_counts(self, classes: Sequence[str]) -> dict[str, int]:
        return {classes[index]: count for index, count in sorted(self.counts.items()) if count}
