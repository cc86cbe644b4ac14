"""Files that grow a frame at a time, and can be closed whole at any moment, even on a full disk."""

import errno
import io
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import tifffile

from ..data.inputs import Frame
from ..inference.detections import Detection
from ..inference.predictor import Predictor
from ..inference.tracking import TrackTable

__all__ = ["GrowingFile", "Request", "Sink", "Write", "is_disk_full"]

_FIRST_RESERVE = 1 << 16

Write = Callable[[Frame, Sequence[Detection]], None]


class Request(NamedTuple):
    """What a writer is told before the first frame."""

    predictor: Predictor
    classes: list[int]  # the indices of those that are kept
    format: str | None  # of the dataset
    tracks: TrackTable | None  # of the frames written so far, if objects are tracked


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class GrowingFile:
    """A head, entries and a tail. The tail is rewritten each time, so the file is always valid."""

    def __init__(self, path: Path, head: bytes = b"", between: bytes = b"", tail: bytes = b""):
        self.path, self._between, self._tail = path, between, tail
        self._start = self.end = len(head)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(head + tail)

    def add(self, entries: list[bytes]) -> None:
        if entries:
            first = self._between if self.end > self._start else b""
            self.write_at(self.end, first + self._between.join(entries))

    def write_at(self, place: int, content: bytes = b"") -> None:
        """Replace all that follows ``place``. Going back needs no more room on the disk."""
        with self.path.open("r+b") as file:
            file.seek(place)
            file.write(content + self._tail)
            file.truncate()
        self.end = place + len(content)


class Sink:
    """A folder in which each frame is either in all of the outputs or in none.

    It holds some disk space in reserve, and frees that for the writing that closes the outputs.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._growing: list[GrowingFile] = []
        self._undo: list[Callable[[], object]] = []
        self._reserve = self.growing(".reserve")
        self.reserve(_FIRST_RESERVE)

    def growing(self, name: str, *parts: bytes) -> GrowingFile:
        self._growing.append(GrowingFile(self.folder / name, *parts))
        return self._growing[-1]

    def reserve(self, size: int) -> None:
        self._reserve.add([os.urandom(size)])  # Zeros take no room on a disk that compresses.

    def require_room(self, size: int) -> None:
        """For a writer that a failed write would leave beyond repair."""
        if shutil.disk_usage(self.folder).free < size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def on_failure(self, undo: Callable[[], object]) -> None:
        """It is called if the present frame is taken back."""
        self._undo.append(undo)

    def free_reserve(self) -> None:
        self._reserve.path.unlink(missing_ok=True)

    def new_file(self, name: str) -> Path:
        path = self.folder / name
        if path.exists():
            raise ValueError(f"another input has the output {name} already")
        self.reserve(2 * len(json.dumps(name)) + 100)  # For its line in the folder's record.
        path.parent.mkdir(parents=True, exist_ok=True)
        self.on_failure(path.unlink)
        return path

    def put_image(self, name: str, pixels: np.ndarray) -> None:
        if pixels.shape[2:] not in ((), (3,)):  # OpenCV would take a fourth band for alpha.
            buffer = io.BytesIO()
            tifffile.imwrite(buffer, pixels, photometric="minisblack", planarconfig="contig")
            self.new_file(name).write_bytes(buffer.getbuffer())
            return
        encoded, content = cv2.imencode(Path(name).suffix, pixels)
        if not encoded:
            raise ValueError(f"{pixels.shape[1]}×{len(pixels)} pixels do not fit in {name}")
        self.new_file(name).write_bytes(content.data)

    @contextmanager
    def frame(self) -> Iterator[None]:
        """If the block fails, what it wrote is taken back."""
        self._undo, ends = [], [file.end for file in self._growing]
        try:
            yield
        except BaseException:
            for undo in self._undo:
                with suppress(OSError):
                    undo()
            for file, end in zip(self._growing, ends, strict=True):
                file.write_at(end)
            raise
