"""Reading and writing video one frame at a time."""

import collections
import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import av.filter
import numpy as np
from av.stream import Disposition

from depthjax import files, images
from depthjax.errors import InputError

# FFmpeg goes by content, and would follow a playlist that is named like a video to other files and hosts.
_ONLY_PLAIN_FILES = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts", "protocol_whitelist": "file"}
_SLACK_S = 0.25  # By how much a whole file may end before its stated length.
_AVI_UNKNOWN = 2**30  # The number of frames that FFmpeg states when it writes to a pipe.
_TICK = Fraction(1, 90000)  # seconds
_HDR, _BT2020, _UNSPECIFIED = (16, 18), 9, 2  # ITU-T H.273's numbers for the PQ and HLG curves, and for primaries.
# HDR's reference white becomes white, and highlights clip. The perceptual intent would darken everything to keep them.
_TO_SDR = "out_transfer=bt709:out_primaries=bt709:intent=relative_colorimetric"
_Timing = tuple[int, int, bool]  # a packet's time and length in ticks, and whether it is marked as corrupt


def _upright(frame: av.VideoFrame) -> Callable[[np.ndarray], np.ndarray]:
    """What the frame's display matrix does to pixels. It can mirror them, which `frame.rotation` does not tell."""
    stored: Any = frame.side_data.get("DISPLAYMATRIX")
    (a, b, _), (c, d, _), _ = np.eye(3) if stored is None else np.frombuffer(stored, np.int32).reshape(3, 3)
    # A pixel (x, y) is shown at (a x + c y, b x + d y).
    turned = abs(b) > abs(a)
    down, across = (-1 if value < 0 else 1 for value in ((b, c) if turned else (d, a)))
    return lambda pixels: np.ascontiguousarray((pixels.swapaxes(0, 1) if turned else pixels)[::down, ::across])


def _to_rgb(width: int, height: int) -> Callable[[av.VideoFrame], np.ndarray]:
    """A function from one stream's frames to uint8 RGB of this size, in the standard dynamic range."""

    @functools.cache  # Its colour table takes seconds to compute.
    def graph(pixel_format: str) -> av.filter.Graph:
        made = av.filter.Graph()
        source = made.add("buffer", f"video_size={width}x{height}:pix_fmt={pixel_format}:time_base=1/1")
        steps = made.add("scale", f"{width}:{height}:{_TO_SDR}"), made.add("format", "rgb24"), made.add("buffersink")
        made.link_nodes(source, *steps).configure()
        return made

    def convert(frame: av.VideoFrame) -> np.ndarray:
        if frame.color_trc in _HDR:
            if frame.color_primaries == _UNSPECIFIED:
                frame.color_primaries = _BT2020
            (mapping := graph(frame.format.name)).vpush(frame)
            frame = mapping.vpull()
        return frame.to_ndarray(width=width, height=height, format="rgb24")

    return convert


def _loses_frames(packets: Sequence[_Timing]) -> bool:
    """FFmpeg also marks a packet as corrupt where two whole files were joined, but no time is skipped there."""
    skips = any(later - time > 1.5 * length > 0 for (time, length, _), (later, _, _) in itertools.pairwise(packets))
    return skips and any(corrupt for *_, corrupt in packets)


class Reader:
    """A video's frames as a player shows them: upright, with square pixels. A damaged one gives those that it has."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._container = av.open(str(path.absolute()), options=_ONLY_PLAIN_FILES)
        except av.FFmpegError as error:
            raise InputError(f"{path}: is not a readable video: {error.strerror}") from error
        moving = [
            stream for stream in self._container.streams.video if Disposition.attached_pic not in stream.disposition
        ]
        moving.sort(key=lambda stream: Disposition.default not in stream.disposition)
        if not (moving and moving[0].codec_context):
            self.close()
            raise InputError(f"{path}: has no video stream in a codec that FFmpeg decodes")
        self._stream = moving[0]
        rate = self._stream.average_rate or Fraction(25)
        self.rate = Fraction(rate.numerator, rate.denominator)
        self.length = self._stream.frames or None
        self.times: list[float] = []  # of the frames read so far, in seconds from the first
        self.fault = ""  # why frames are missing or wrong

    def _packets(self) -> Iterator[av.Packet]:
        # If a stream began mid-file, PyAV can raise this after the last packet, as it flushes one that it never listed.
        with self._noting_damage(), contextlib.suppress(IndexError):
            yield from self._container.demux()

    def _note_damage(self, cause: str) -> None:
        self.fault = self.fault or f"is damaged from about frame {len(self.times)}: {cause}"

    @contextlib.contextmanager
    def _noting_damage(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            self._note_damage(str(error.strerror))

    def _decoded(self) -> Iterator[av.VideoFrame]:
        stream, count = self._stream, 0
        ends: dict[int, float] = collections.defaultdict(float)  # seconds, by stream
        recent: collections.deque[_Timing] = collections.deque(maxlen=4)  # A parser marks a packet or two early.
        for packet in self._packets():
            end = ((packet.pts or packet.dts or 0) + (packet.duration or 0)) * (packet.time_base or 0)
            ends[packet.stream_index] = max(ends[packet.stream_index], float(end))
            if packet.stream_index == stream.index and packet.size:
                count += 1
                recent.append((packet.dts or 0, packet.duration or 0, packet.is_corrupt))
                if _loses_frames(recent):
                    self._note_damage("some of its data is missing")
                with self._noting_damage():
                    yield from stream.decode(packet)
        with self._noting_damage():
            yield from stream.decode(None)
        if self.fault:
            return
        kind = self._container.format.name
        if kind in ("avi", "matroska,webm"):  # AVI counts dropped frames in its length, and Matroska counts none.
            found, stated = self._seconds(ends)
            if found < stated - _SLACK_S - 1 / self.rate:
                self.fault = f"is truncated: it has {found:.1f} of {stated:.1f} seconds"
        elif stream.frames and count < len(stream.index_entries):  # Unlike `frames`, the index follows an edit list.
            self.fault = f"is truncated: it has {count} of {len(stream.index_entries)} frames"

    def _seconds(self, ends: Mapping[int, float]) -> tuple[float, float]:
        """The length that was read of an AVI or Matroska file, and the one that it states."""
        stream, whole = self._stream, (self._container.duration or 0) / av.time_base
        if self._container.format.name == "avi":
            return ends[stream.index], float(stream.frames % _AVI_UNKNOWN * (stream.time_base or 0))
        if own := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
            return ends[stream.index], min(whole, 3600 * int(own[1]) + 60 * int(own[2]) + float(own[3]))
        return max(ends.values(), default=0), whole  # That may be the length of the sound, or of the subtitles.

    def __iter__(self) -> Iterator[np.ndarray]:
        stream, codec = self._stream, self._stream.codec_context
        height = codec.height  # Read once, as the codec's follows a stream whose size changes.
        images.require_size(self._path, height, codec.width)
        width = round(codec.width * float(stream.sample_aspect_ratio or 1))
        images.require_size(self._path, height, width)
        to_rgb = _to_rgb(width, height)
        for frame in self._decoded():
            if frame.is_corrupt:
                self._note_damage("the decoder had to guess parts of it")
            # AVI has no presentation times, and FFmpeg's guesses are out of order where frames are.
            ticks = frame.dts if self._container.format.name == "avi" else frame.pts
            stamp = float((ticks or 0) * (stream.time_base or 0))
            if not self.times:
                upright, start = _upright(frame), stamp
            time = stamp - start
            if self.times and time < self.times[-1] + 2 * _TICK:  # Times can be absent, or start again.
                time = self.times[-1] + float(1 / self.rate)
            self.times.append(time)
            try:
                pixels = to_rgb(frame)
            except av.FFmpegError as error:
                raise InputError(f"{self._path}: FFmpeg cannot convert its colours: {error.strerror}") from error
            yield upright(pixels)

    def close(self) -> None:
        """Releases the file."""
        self._container.close()


@contextlib.contextmanager
def writer(path: Path, rate: Fraction) -> Iterator[Callable[[np.ndarray, float], None]]:
    """Gives a function to append a uint8 RGB frame, at a time in seconds, to an H.264 file that appears at the end."""

    def write(picture: np.ndarray, time: float) -> None:
        # Chroma subsampling needs even sides.
        picture = np.pad(picture, [(0, picture.shape[0] % 2), (0, picture.shape[1] % 2), (0, 0)], mode="edge")
        if not stream.codec_context.is_open:
            stream.codec_context.height, stream.codec_context.width = picture.shape[:2]
        frame = av.VideoFrame.from_ndarray(picture, "rgb24")
        frame.pts, frame.time_base = round(time / _TICK), _TICK
        container.mux(stream.encode(frame))

    with files.replacing(path) as partial:
        try:
            with av.open(str(partial), "w", "mp4") as container:
                stream: Any = container.add_stream("libx264", rate, {"preset": "veryfast"})
                stream.codec_context.time_base = _TICK
                yield write
                container.mux(stream.encode())
        except av.FFmpegError as error:
            raise InputError(f"{path}: cannot write: {error.strerror}") from error
