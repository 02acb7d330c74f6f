"""Reading and writing video one frame at a time."""

import contextlib
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np

from depthjax import images
from depthjax.errors import InputError

# FFmpeg goes by content, and would follow a playlist that is named like a video to other files and hosts.
_ONLY_PLAIN_FILES = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts", "protocol_whitelist": "file"}


class Reader:
    """A video's frames as a player shows them: upright, with square pixels."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._explained():
            self._container = av.open(str(path.absolute()), options=_ONLY_PLAIN_FILES)
        if not self._container.streams.video:
            self.close()
            raise InputError(f"{path}: has no video stream")
        self._stream = self._container.streams.video[0]
        self.rate = self._stream.average_rate or Fraction(25)
        self.length = self._stream.frames or None

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            raise InputError(f"{self._path}: is not a readable video: {error.strerror}") from error

    def __iter__(self) -> Iterator[np.ndarray]:
        stream, packets = self._stream, 0
        images.require_size(self._path, stream.height, stream.width)
        width = round(stream.width * (stream.sample_aspect_ratio or 1))
        images.require_size(self._path, stream.height, width)
        with self._explained():
            for packet in self._container.demux(stream):
                packets += bool(packet.size)
                for frame in packet.decode():
                    pixels = frame.to_ndarray(width=width, height=stream.height, format="rgb24")
                    yield np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))
        # AVI counts dropped frames in its length, so there a shortfall proves nothing.
        if not packets or (self._container.format.name != "avi" and packets < stream.frames):
            raise InputError(f"{self._path}: is truncated: it has {packets} of {stream.frames} frames")

    def close(self) -> None:
        """Releases the file."""
        self._container.close()


class Writer:
    """An H.264 file, created at the first frame."""

    def __init__(self, path: Path, rate: Fraction) -> None:
        self._path, self._rate = path, rate
        self._stream: Any = None

    def write(self, picture: np.ndarray) -> None:
        """Appends a uint8 RGB frame."""
        # Chroma subsampling needs even sides.
        picture = np.pad(picture, [(0, picture.shape[0] % 2), (0, picture.shape[1] % 2), (0, 0)], mode="edge")
        if self._stream is None:
            container = av.open(str(self._path.absolute()), "w")
            self._stream = container.add_stream("libx264", self._rate, {"preset": "veryfast"})
            self._stream.height, self._stream.width = picture.shape[:2]
        self._stream.container.mux(self._stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))

    def close(self) -> None:
        """Finishes the file."""
        if self._stream is not None:
            self._stream.container.mux(self._stream.encode())
            self._stream.container.close()
