"""The files to predict on, each with a name and an id that no other has, and their frames."""

import itertools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from .formats import coco_files
from .formats.coco import listed_image_ids
from .images import is_image, list_files, read_image

__all__ = ["Frame", "Input", "count_frames", "gather_inputs", "read_frames"]

_VIDEOS = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".mts"}


@dataclass
class Input:
    path: Path
    name: str  # the path below the folder that all inputs share
    stem: str  # the name without its extension, unless that could equal another's
    image_id: int | str | None  # from a COCO file that lists it

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in _VIDEOS


@dataclass
class Frame:
    source: Input
    image_id: int | str
    bgr: np.ndarray
    number: int | None = None  # in a video, from 0
    rate: float = 0.0

    @property
    def stem(self) -> str:
        """A relative path for this frame's own outputs."""
        return self.source.stem if self.number is None else f"{self.source.name}/{self.number:06d}"


def gather_inputs(sources: Sequence[Path], outputs: Sequence[Path]) -> list[Input]:
    """Files as given and folders at any depth, less what an earlier run wrote to ``outputs``."""
    paths: dict[Path, None] = {}
    folders = []
    written = [Path(os.path.abspath(folder)) for folder in outputs]
    for source in (Path(os.path.abspath(source)) for source in sources):
        if not source.exists():
            raise ValueError(f"No such file or folder: {source}")
        if any(map(source.is_relative_to, written)):
            raise ValueError(f"The outputs would overwrite {source}; choose another --output")
        folders.append(source if source.is_dir() else source.parent)
        found = [source]
        if source.is_dir():
            found = [p for p in list_files(source) if is_image(p) or p.suffix.lower() in _VIDEOS]
        paths |= {path: None for path in found if not any(map(path.is_relative_to, written))}
    if not paths:
        raise ValueError(f"No images or videos in {', '.join(map(str, sources))}")
    # Where the images belong to a COCO dataset, its ids make the results comparable with it.
    known: dict[str, int | str] = {}
    for annotation_file in (
        file for folder in dict.fromkeys(folders) for file in coco_files(folder)
    ):
        known |= listed_image_ids(annotation_file)
    if len({known.get(str(path)) for path in paths} - {None}) < len(paths):
        known = {}
    root = os.path.commonpath(folders)
    names = [path.relative_to(root) for path in paths]
    claims = Counter(
        n.as_posix().casefold() for name in names for n in {name, name.with_suffix("")}
    )
    inputs = []
    for path, name in zip(paths, names, strict=True):
        stem = name.with_suffix("").as_posix()
        stem = stem if claims[stem.casefold()] == 1 else name.as_posix()
        inputs.append(Input(path, name.as_posix(), stem, known.get(str(path))))
    return inputs


def _declared_frames(video: cv2.VideoCapture) -> int:
    return max(int(video.get(cv2.CAP_PROP_FRAME_COUNT)), 0)


def count_frames(inputs: Sequence[Input]) -> int:
    return sum(_declared_frames(cv2.VideoCapture(str(i.path))) if i.is_video else 1 for i in inputs)


def read_frames(inputs: Sequence[Input]) -> Iterator[Frame | ValueError]:
    """Each image and each frame of each video. A file that cannot be read gives its error."""
    numbers = itertools.count(1)
    for item in inputs:
        try:
            if item.is_video:
                yield from _video_frames(item, numbers)
            else:
                image_id = next(numbers) if item.image_id is None else item.image_id
                yield Frame(item, image_id, read_image(item.path))
        except ValueError as error:
            yield error


def _video_frames(item: Input, numbers: Iterator[int]) -> Iterator[Frame]:
    video, count = cv2.VideoCapture(str(item.path)), 0
    try:
        while (picture := video.read()[1]) is not None:
            yield Frame(item, next(numbers), picture, count, video.get(cv2.CAP_PROP_FPS))
            count += 1
        # Some containers only estimate their length.
        if count == 0 or count < 0.9 * _declared_frames(video) - 1:
            raise ValueError(f"Cannot read the video {item.path} beyond frame {count}")
    finally:
        video.release()
