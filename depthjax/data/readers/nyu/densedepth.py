"""DenseDepth's packaging (`nyu_data.zip`): in-painted depth, listed in two CSV files."""

import functools
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from depthjax import images
from depthjax.data.frames import Asset, Dataset, Split, lazy_splits
from depthjax.data.readers.nyu import kinect, labelled
from depthjax.data.split_lists import read_rows
from depthjax.errors import InputError

_FRAMES = {"train": 50_688, "test": 654}
_ADVICE = "The rest are in DenseDepth's nyu_data.zip."


def _training_depth(path: Path) -> np.ndarray:
    """Training maps have 8 bits with 255 for 10 m, unless they were converted to the test maps' millimetres."""
    with images.opened(path) as image:
        scale = 25.5 if image.mode == "L" else 1000
    return images.read_depth(path, scale)


def find(folders: Sequence[Path]) -> Path | None:
    """The directory that holds this packaging. A spare list without its frames is no copy."""
    listing = [f for f in folders if any((f / f"nyu2_{name}.csv").is_file() for name in kinect.SPLITS)]
    whole = (f for f in listing if any((f / f"nyu2_{name}").is_dir() for name in kinect.SPLITS))
    return kinect.only_copy(whole) or next(iter(listing), None)


def read(source: str, root: Path, split_dir: Path | None) -> Dataset:
    """Lists the frames of the CSV files."""

    def split(name: str) -> Split:
        table = root / f"nyu2_{name}.csv"
        if not table.is_file():
            return Split([], _FRAMES[name], _ADVICE)
        listed = {}
        for line, fields in read_rows(table):
            if len(fields) < 2:
                raise InputError(f"{table}, line {line}: should name an image and its depth map")
            image, depth = (root / PurePosixPath(field.removeprefix("data/")) for field in fields[:2])
            listed[image] = depth
        frames = []
        for image, depth in sorted(listed.items()):
            truth = (
                Asset.depth(depth, 1000) if name == "test" else Asset(depth, functools.partial(_training_depth, depth))
            )
            if image.is_file():
                label = image.stem if name == "test" else f"{image.parent.name}_{image.stem}"
                truths = {"inpainted": truth} if depth.is_file() else {}
                frames.append(kinect.frame(label, image.parent.name, Asset.image(image), truths))
        # Test files are numbered as in the labelled set. The training list has no pinned source.
        numbers = (image.stem.partition("_")[0].lstrip("0") or "0" for image in listed)
        return Split(frames, len(listed), _ADVICE, own_list=name == "test" and labelled.SPLITS.differs(numbers))

    return Dataset("nyu", source, lazy_splits(split, kinect.SPLITS), kinect.INPAINTED)
