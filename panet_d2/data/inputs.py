"""The files to predict on, each with a name and an id that no other has, and their frames."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from .formats import coco_files
from .formats.coco import listed_image_ids
from .images import count_pages, is_image, list_files, read_image, read_pages
from .names import natural_key
from .prefetch import map_ahead

__all__ = ["Frame", "Input", "count_frames", "files_in", "gather_inputs", "read_frames"]

logger = logging.getLogger(__name__)
_VIDEOS = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".mts"}


@dataclass
class Input:
    """A file. An image that was never one has an empty path."""

    path: Path = Path()
    name: str = ""  # the path below the folder that all inputs share
    stem: str = ""  # the name without its extension, unless that could equal another's
    image_id: int | str | None = None  # from a COCO file that lists it
    first_spare_id: int = 1  # for the images and frames that have none

    @property
    def is_video(self) -> bool:
        return self.path.suffix.lower() in _VIDEOS


@dataclass(eq=False)
class Frame:
    """An image, a page of a stack or a frame of a video."""

    source: Input
    # As data/images.py reads them. A file that cannot be read has none, and an error instead.
    pixels: np.ndarray = field(default_factory=lambda: np.zeros((0, 0, 3), np.uint8))
    number: int | None = None  # in a video or a stack, from 0
    rate: float = 0.0
    pages: int = 1  # of its stack
    image_id: int | str = 0
    error: Exception | None = None  # why it could not be read or predicted

    @property
    def file_name(self) -> str | None:
        return str(self.source.path) if self.source.path.name else None

    @property
    def sequence(self) -> Path:
        """What it is a frame of: a video, a stack, or a folder of images."""
        whole = self.number is not None or self.source.is_video
        return self.source.path if whole else self.source.path.parent

    @property
    def stem(self) -> str:
        """A relative path for this frame's own outputs."""
        return self.source.stem if self.number is None else f"{self.source.name}/{self.number:06d}"

    def __str__(self) -> str:
        return f"{self.source.path}" + ("" if self.number is None else f", frame {self.number}")


def files_in(source: Path, in_sequence: bool = False) -> list[Path]:
    """A folder's images and videos, at any depth. A file stands for itself.

    Args:
        in_sequence: each folder's images come together, with frame9 before frame10.
    """
    if not source.is_dir():
        return [source]
    files = [path for path in list_files(source) if is_image(path) or Input(path).is_video]
    return sorted(files, key=_place_in_sequence) if in_sequence else files


def _place_in_sequence(path: Path) -> tuple[Path, bool, list]:
    return path.parent, Input(path).is_video, natural_key(path.name)


def gather_inputs(
    sources: Sequence[Path], outputs: Collection[Path] = (), in_sequence: bool = False
) -> list[Input]:
    """Files as given and folders at any depth, less the files that are earlier ``outputs``."""
    paths: dict[Path, None] = {}
    folders = []
    written = {path.resolve() for path in outputs}
    for source in (Path(os.path.abspath(source)) for source in sources):
        if not source.exists():
            raise ValueError(f"No such file or folder: {source}")
        folders.append(source if source.is_dir() else source.parent)
        found = files_in(source, in_sequence)
        paths |= {path: None for path in found if not written or path.resolve() not in written}
    if not paths:
        raise ValueError(f"No images or videos in {', '.join(map(str, sources))}")
    known, first_spare_id = _listed_ids(list(paths), folders)
    root = os.path.commonpath(folders)
    names = [path.relative_to(root) for path in paths]
    claims = Counter(
        n.as_posix().casefold() for name in names for n in {name, name.with_suffix("")}
    )
    inputs = []
    for path, name in zip(paths, names, strict=True):
        stem = name.with_suffix("").as_posix()
        stem = stem if claims[stem.casefold()] == 1 else name.as_posix()
        inputs.append(Input(path, name.as_posix(), stem, known.get(path), first_spare_id))
    return inputs


def _listed_ids(paths: list[Path], folders: list[Path]) -> tuple[dict[Path, int | str], int]:
    """The ids from COCO files beside the images, and the first number that is no image's id."""
    listed: dict[str, int | str] = {}
    for file in (file for folder in dict.fromkeys(folders) for file in coco_files(folder)):
        listed |= listed_image_ids(file)
    ids = {path: listed[str(path)] for path in paths if str(path) in listed}
    # Two datasets may use one id, which must not then stand for both images.
    users = Counter(ids.values())
    ids = {path: id_ for path, id_ in ids.items() if users[id_] == 1}
    first_spare = 1 + max([0, *(id_ for id_ in listed.values() if isinstance(id_, int))])
    if listed and (others := [path for path in paths if path not in ids]):
        logger.warning(
            "%d inputs, such as %s, have no id of their own in a COCO file; theirs start at %d",
            len(others),
            others[0].name,
            first_spare,
        )
    return ids, first_spare


def _opencv_path(path: Path) -> Any:
    """OpenCV crashes on text for a name that is not UTF-8, and takes its bytes."""
    return str(path) if str(path).isprintable() else os.fsencode(path)


def _count_video_frames(path: Path) -> int:
    """As the file declares it."""
    return max(int(cv2.VideoCapture(_opencv_path(path)).get(cv2.CAP_PROP_FRAME_COUNT)), 0)


def count_frames(inputs: Sequence[Input]) -> int:
    """For a progress bar. A stack counts as one, so that no image is opened for it."""
    return sum(_count_video_frames(item.path) if item.is_video else 1 for item in inputs)


def read_frames(
    inputs: Sequence[Input], *, pages_are_channels: bool = False, threads: int = 0
) -> Iterator[Frame]:
    """Every frame, with an id of its own. The threads decode the next files meanwhile."""

    def start(item: Input) -> tuple[Frame, Iterator[Frame]]:
        frames = _frames(item, pages_are_channels)
        return next(frames), frames

    spare_ids = itertools.count(max((item.first_spare_id for item in inputs), default=1))
    for first, rest in map_ahead(start, inputs, threads, lambda pair: pair[0].pixels.nbytes):
        for frame in itertools.chain([first], rest):
            if not frame.error:
                listed = frame.source.image_id if frame.number is None else None
                frame.image_id = next(spare_ids) if listed is None else listed
            yield frame


def _frames(item: Input, pages_are_channels: bool) -> Iterator[Frame]:
    try:
        if item.is_video:
            yield from _video_frames(item)
            return
        pages = count_pages(item.path, pages_are_channels=pages_are_channels)
        if pages > 1:
            read = read_pages(item.path, pages_are_channels=pages_are_channels)
            yield from (Frame(item, pixels, page, pages=pages) for page, pixels in enumerate(read))
        else:
            yield Frame(item, read_image(item.path))
    except ValueError as error:
        yield Frame(item, error=error)
    except Exception as error:  # A decoder may run out of memory, or fail in its own way.
        yield Frame(item, error=ValueError(f"Cannot read {item.path}: {error!r}"))


def _video_frames(item: Input) -> Iterator[Frame]:
    video, count = cv2.VideoCapture(_opencv_path(item.path)), 0
    try:
        while (picture := video.read()[1]) is not None:
            yield Frame(item, picture, count, video.get(cv2.CAP_PROP_FPS))
            count += 1
        # Some containers only estimate their length.
        if count == 0 or count < 0.9 * _count_video_frames(item.path) - 1:
            raise ValueError(f"Cannot read the video {item.path} beyond frame {count}")
    finally:
        video.release()
