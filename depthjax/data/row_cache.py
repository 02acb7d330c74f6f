"""Rows of a batch at the training size, stored once so that later epochs neither decode nor resize.

They are TFDS shards in the cache, and only a cache: a change to the rows or their layout raises `_VERSION`. A record
holds each array's bytes. Depth is mostly zeros, so it keeps a bit per pixel and the measured values alone.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import shutil
import stat
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from depthjax import files
from depthjax.data import builder, prepared
from depthjax.data.batches import Batch, TrainingSet
from depthjax.data.frames import Dataset

log = logging.getLogger(__name__)
_VERSION = 4
_NAME, _SPLIT = "rows", "train"


def _encode(row: Batch) -> dict[str, bytes]:
    measured = row.depth != 0
    leaves = jax.tree.leaves(row._replace(depth=row.depth[measured]))
    return {"measured": np.packbits(measured).tobytes()} | {str(i): leaf.tobytes() for i, leaf in enumerate(leaves)}


def _decode(assets: dict[str, bytes], template: Batch) -> Batch:
    leaves, structure = jax.tree.flatten(template)
    flat = jax.tree.unflatten(structure, [np.frombuffer(assets[str(i)], leaf.dtype) for i, leaf in enumerate(leaves)])
    depth = np.zeros(template.depth.size, template.depth.dtype)
    measured = np.unpackbits(np.frombuffer(assets["measured"], np.uint8), count=depth.size).view(bool)
    depth[np.flatnonzero(measured)] = flat.depth
    return jax.tree.map(lambda values, like: values.reshape(like.shape), flat._replace(depth=depth), template)


def _changed(path: Path) -> tuple[int, ...]:
    """Archives and copies can restore a modification time, but nothing restores this one. A link has its own."""
    own = path.lstat()
    target = path.stat() if stat.S_ISLNK(own.st_mode) else own
    return target.st_size, max(own.st_ctime_ns, target.st_ctime_ns)


def _obstacle(root: Path, needed: int) -> str | None:
    """Why `needed` bytes should not be stored in `root`, which this creates."""
    with contextlib.suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
    if not os.access(root, os.W_OK):
        return f"{root} cannot be written"
    if needed > (free := shutil.disk_usage(root).free) / 2:
        return f"at the training size they take {needed / 2**30:.1f} GiB, and {root} has {free / 2**30:.1f} free"
    return None


def _key(data: TrainingSet, datasets: Sequence[Dataset]) -> str:
    """Changes whenever a row would."""
    frames, truth_types = zip(*data.frames, strict=True)
    how = truth_types, dataclasses.astuple(data.framing), data.second_view, data.max_depth
    stamps = builder.stamps(datasets, frames, _changed)
    return hashlib.sha256(json.dumps([_VERSION, stamps, how]).encode()).hexdigest()[:16]


def stored_rows(data: TrainingSet, datasets: Sequence[Dataset], *, draws: int) -> Callable[[int], Batch]:
    """`data.row`, but read from the cache, for a run that will draw `draws` rows from frames of `datasets`.

    If the rows are not there, and storing them would not pay, is impossible or would take over half of the free
    space, it is `data.row` itself.
    """
    root, count, template = files.cache_directory() / "datasets", len(data.frames), data.row(0)
    target = files.location(root / _key(data, datasets) / _NAME / prepared.TFDS_VERSION)
    if not target.exists():
        if draws < 2 * count:
            return data.row
        if obstacle := _obstacle(root, count * sum(map(len, _encode(template).values()))):
            log.warning(f"Frames will be decoded at every visit, which is slower: {obstacle}. DEPTHJAX_CACHE moves it.")
            return data.row

    def record(index: int) -> builder.Record:
        return data.frames[index][0].name, _encode(data.row(index))

    def index(shards: dict[str, list[str]]) -> dict[str, Any]:
        return {"shards": shards[_SPLIT]}

    builder.write_once(target, _NAME, {_SPLIT: range(count)}, record, index)
    log.info(f"reading TFDS shards in {target}")
    shards = files.read_json(target / prepared.INDEX)["shards"]
    read = prepared.record_reader(target, _SPLIT, shards, remedy="remove the directory")
    return lambda index: _decode(read(index), template)
