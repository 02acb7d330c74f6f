"""TFDS's own `nyu_depth_v2`, as `tfds.load` leaves it: TFRecord shards without frame or scene names.

TFDS reads those only in sequence and through TensorFlow, so this finds each record by its length prefix.
"""

import functools
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from depthjax import images
from depthjax.data.frames import Asset, Dataset, Frame, Split, lazy_splits
from depthjax.data.readers.nyu import kinect
from depthjax.errors import InputError

_SHARDS = {
    "train": "nyu_depth_v2-train.tfrecord-?????-of-?????",
    "test": "nyu_depth_v2-validation.tfrecord-?????-of-?????",
}
_FRAMES = {"train": 47_584, "test": 654}
_HEADER = struct.Struct("<QI")  # The length and its checksum; four more bytes of checksum follow the record.


def _records(path: Path) -> Iterator[tuple[int, int]]:
    """Each record's offset and length."""
    end, offset = path.stat().st_size, 0
    with path.open("rb") as file:
        while offset < end:
            file.seek(offset)
            length, _ = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\xff"))
            start, offset = offset + _HEADER.size, offset + _HEADER.size + length + 4
            if offset > end:
                raise InputError(f"{path}: is truncated")
            yield start, length


def _checksum(record: bytes) -> bytes:
    """TFRecord's masked CRC-32C."""
    crc = google_crc32c.value(record)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _load(path: Path, start: int, length: int, field: str) -> np.ndarray:
    from google.protobuf.message import DecodeError
    from tensorflow_datasets.proto import tf_example_pb2

    try:
        stored = np.fromfile(path, np.uint8, length + 4, offset=start).tobytes()
        if _checksum(record := stored[:length]) != stored[length:]:
            raise ValueError("its checksum differs")
        feature: Any = tf_example_pb2.Example.FromString(record).features.feature[field]
        if field == "image":
            return images.read_image(feature.bytes_list.value[0], path)
        return images.measured(np.array(feature.float_list.value, np.float32).reshape(kinect.SIZE))
    except (DecodeError, IndexError, ValueError) as error:
        raise InputError(f"{path}: the record at byte {start} is damaged: {error}") from error


def _frame(name: str, path: Path, start: int, length: int) -> Frame:
    image, depth = (Asset(path, functools.partial(_load, path, start, length, field)) for field in ("image", "depth"))
    return kinect.frame(name, "", image, {"depth": depth})


def find(folders: Sequence[Path]) -> Path | None:
    """The directory of the shards."""
    return kinect.only_copy(folder for folder in folders if any(any(folder.glob(p)) for p in _SHARDS.values()))


def read(source: str, root: Path, split_dir: Path | None) -> Dataset:
    """TFDS's `validation` split is the official test split."""

    def split(name: str) -> Split:
        shards = enumerate(sorted(root.glob(_SHARDS[name])))
        frames = [
            _frame(f"{name}_{s:03d}_{i:04d}", path, *at) for s, path in shards for i, at in enumerate(_records(path))
        ]
        return Split(frames, _FRAMES[name], "tfds.load('nyu_depth_v2') downloads the rest.")

    truth_types = {"depth": "TFDS's float16 depth as camera z; not comparable with scores on raw depth"}
    return Dataset("nyu", source, lazy_splits(split, kinect.SPLITS), truth_types)
