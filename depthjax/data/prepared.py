"""The prepared format, and reading it back without TensorFlow.

A prepared dataset is a TFDS dataset in ArrayRecord shards, which allow random access, with an index beside them. A
record maps each asset's key to its bytes: an image file as it was supplied, or a zlib-compressed float32 `.npy`.
Nothing is resized or re-quantised. The index holds everything else about each frame.
"""

import functools
import io
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from etils import epath

from depthjax import files, images
from depthjax.data.frames import Asset, Dataset, Frame, Split, ViewAsset, lazy_splits
from depthjax.errors import InputError
from depthjax.ops import Camera, Pose

FORMAT_VERSION = 1
INDEX = "depthjax.json"
TFDS_VERSION = f"{FORMAT_VERSION}.0.0"


def encode_depth(depth: np.ndarray) -> bytes:
    """A truth map's bytes in a record."""
    buffer = io.BytesIO()
    np.save(buffer, depth)
    return zlib.compress(buffer.getbuffer(), 1)


def describe(frame: Frame) -> dict[str, Any]:
    """A frame's entry in the index."""
    return {
        "name": frame.name,
        "scene": frame.scene,
        "camera": [float(value) for value in frame.camera],
        "metric": frame.metric,
        "truths": list(frame.truths),
        "views": {kind: view.pose and [part.tolist() for part in view.pose] for kind, view in frame.views.items()},
    }


def find(directory: epath.Path, name: str) -> epath.Path | None:
    """The prepared dataset that `directory` is, or holds as `prepare` left it."""
    candidates = (directory, directory / TFDS_VERSION, directory / name / TFDS_VERSION)
    return next((candidate for candidate in candidates if (candidate / INDEX).exists()), None)


def record_reader(
    directory: epath.Path, split: str, shards: list[str], remedy: str = "remove the directory, and prepare again"
) -> Callable[[int], dict[str, bytes]]:
    """A function from a record's index to its assets. `remedy` is the advice for damaged shards."""
    from array_record.python.array_record_data_source import ArrayRecordDataSource
    from tensorflow_datasets.proto import tf_example_pb2

    try:
        source = ArrayRecordDataSource([str(directory / shard) for shard in shards])
    except (RuntimeError, ValueError) as error:
        raise InputError(f"{directory}: the {split} shards are missing or damaged; {remedy} ({error})") from error

    def record(index: int) -> dict[str, bytes]:
        try:
            features = tf_example_pb2.Example.FromString(source[index]).features.feature
        except (RuntimeError, ValueError, IndexError) as error:
            raise InputError(f"{directory}: {split} record {index} is damaged; {remedy} ({error})") from error
        keys, contents = (features[f"assets/{name}"].bytes_list.value for name in ("key", "content"))
        return {key.decode(): content for key, content in zip(keys, contents, strict=True)}

    return record


def _frame(entry: dict[str, Any], directory: epath.Path, record: Callable[[], dict[str, bytes]]) -> Frame:
    origin = f"{directory} ({entry['name']})"

    def image(key: str) -> Asset:
        # What `prepare` once accepted always opens.
        return Asset(origin, lambda: images.read_image(record()[key], origin, accept_dark=True))

    def truth(key: str) -> Asset:
        return Asset(origin, lambda: np.load(io.BytesIO(zlib.decompress(record()[key])), allow_pickle=False))

    return Frame(
        entry["name"],
        entry["scene"],
        Camera(*entry["camera"]),
        image("image"),
        truths={kind: truth(f"truth/{kind}") for kind in entry["truths"]},
        views={
            kind: ViewAsset(image(f"view/{kind}"), pose and Pose(*(np.array(part, np.float32) for part in pose)))
            for kind, pose in entry["views"].items()
        },
        metric=entry["metric"],
        truth_sizes=(),
    )


def read(directory: epath.Path, name: str) -> Dataset:
    """Opens what `builder.prepare` wrote."""
    index = files.read_json(directory / INDEX)
    files.require_version(directory / INDEX, index.get("format_version"), FORMAT_VERSION)
    if index["dataset"] != name:
        raise InputError(f"{directory}: was prepared from {index['dataset']}, not {name}")

    def split(split_name: str) -> Split:
        stored = index["splits"][split_name]
        frames = []
        if stored["frames"]:
            # A frame's assets are read one after another.
            record = functools.lru_cache(32)(record_reader(directory, split_name, stored["shards"]))
            frames = [_frame(e, directory, functools.partial(record, i)) for i, e in enumerate(stored["frames"])]
        return Split(frames, stored["expected"], stored["advice"], stored["empty"], stored.get("own_list", False))

    splits = lazy_splits(split, index["splits"])
    settings = index["fingerprint"], index.get("id", "")
    return Dataset(name, str(directory), splits, index["truth_types"], prepared=True, settings=settings)
