"""From `DATASET:SOURCE` to a dataset."""

import importlib
import logging
from pathlib import Path

from depthjax import files
from depthjax.data import prepared
from depthjax.data.frames import Dataset
from depthjax.errors import InputError, require_choice

log = logging.getLogger(__name__)
# Each is a module of `depthjax.data.readers` with `read(source, split_dir) -> Dataset`.
DATASETS = ("kitti", "kitti_stereo", "vkitti2", "drivingstereo", "nyu", "make3d", "folder", "synthetic")


def open_dataset(spec: str, split_dir: files.PathLike | None = None) -> Dataset:
    """Opens `DATASET:SOURCE`, where SOURCE is the download as it lies on disk, or a prepared directory."""
    name, colon, source = spec.partition(":")
    if not colon and name not in DATASETS:
        raise InputError(f"the data source {spec!r} should be DATASET:SOURCE, with one of {', '.join(DATASETS)}")
    require_choice("the dataset", name, DATASETS)
    if source and (directory := prepared.find(files.location(source), name)):
        if split_dir:
            log.warning(f"{source}: keeps the splits that it was prepared with, so {split_dir} is not read for it")
        return prepared.read(directory, name)
    begun = Path(source).expanduser() / name
    if source and (begun / files.LOCK).exists() and not files.entries(begun):
        raise InputError(f"{source}: prepare has not finished here; wait for it, or run it again")
    reader = importlib.import_module(f"depthjax.data.readers.{name}")
    return reader.read(source, files.existing_directory(split_dir) if split_dir else None)
