"""Writing a video that a browser plays."""

from fractions import Fraction
from typing import Any

import av
import numpy as np

from .sink import Sink

__all__ = ["Video"]

_BUFFER = 1 << 19  # More than FFmpeg holds back before it writes.
_BT_601, _LIMITED_RANGE = 6, 1  # What FFmpeg converts to. Untold, a browser would guess otherwise.
# With no latency, a frame is on the disk when it has been written, and the encoder holds none.
_H264 = {"preset": "veryfast", "tune": "zerolatency", "crf": "21"}


class Video:
    """H.264 in an MP4 file, with the frames' own width and height."""

    def __init__(self, sink: Sink, name: str, rate: float, height: int, width: int) -> None:
        self._sink, self._name, self._frames = sink, name, 0
        self._failure: av.FFmpegError | None = None
        self._path = sink.new_file(name)
        # The index goes to the front, so that playing starts before the file has arrived.
        self._file = av.open(str(self._path.absolute()), "w", "mp4", {"movflags": "+faststart"})
        frame_rate = Fraction(rate or 25).limit_denominator(1001)
        self._stream: Any = self._file.add_stream("h264", frame_rate, _H264)
        codec = self._stream.codec_context
        codec.height, codec.width, codec.thread_count = height, width, 1 + height * width // 10**6
        # The usual format, with colour at half the resolution, has no odd sizes.
        codec.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        codec.colorspace, codec.color_range = _BT_601, _LIMITED_RANGE

    def write(self, bgr: np.ndarray) -> None:
        # After one failed write, FFmpeg never writes the index that makes the file playable.
        self._sink.require_room(bgr.nbytes + _BUFFER)
        self._sink.reserve(32)  # For its place in that index.
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(bgr), "bgr24")
        frame.pts = self._frames
        try:
            self._file.mux(self._stream.encode(frame))
        except av.FFmpegError as error:
            self._failure = error
            raise
        self._frames += 1

    def close(self) -> None:
        """A file that would not play is removed."""
        try:
            with self._file:
                self._file.mux(self._stream.encode() if self._frames else [])
        except av.FFmpegError as error:
            self._failure = self._failure or error
        if self._failure or not self._frames:
            self._path.unlink(missing_ok=True)
        if self._failure and self._frames:
            number, reason = self._failure.errno, self._failure.strerror
            raise OSError(number, f"Cannot finish {self._name} ({reason}), so it was removed")
