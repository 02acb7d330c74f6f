"""DrivingStereo. Its many archives unpack in many ways, so files are joined by name, wherever they lie."""

import collections
import functools
import re
from pathlib import Path

import numpy as np

from depthjax import files
from depthjax.data.calibration import Calibration
from depthjax.data.frames import DEPTH, Asset, Dataset, Frame, Split, ViewAsset, lazy_splits
from depthjax.errors import InputError
from depthjax.ops import Camera
from depthjax.resizing import Size

_TEST_SEQUENCES = ("2018-07-11-14-48-52", "2018-08-01-11-13-14", "2018-08-07-13-46-08", "2018-10-11-16-03-19")
_FRAMES = {"train": 174_431, "test": 7_751}
_KINDS = {"left-image": (".jpg", ".png"), "right-image": (".jpg", ".png"), "depth-map": (".png",), "calib": (".txt",)}
_HALF, _FULL = 1, 2


def _index(root: Path) -> dict[tuple[str, int], dict[str, Path]]:
    """The files by (kind, size) and stem. The directories' names tell both."""
    found = collections.defaultdict(list)
    for folder in files.directories(root, 4):
        parts = [part.lower().replace("_", "-") for part in folder.relative_to(root).parts]
        if kind := next((kind for part in reversed(parts) for kind in _KINDS if kind in part), None):
            found[kind, _FULL if re.search("full-(size|image)", "/".join(parts)) else _HALF].append(folder)
    return {(k, size): files.merged_by_stem(found[k, size], _KINDS[k]) for k in _KINDS for size in (_HALF, _FULL)}


def read(source: str, split_dir: Path | None) -> Dataset:
    """Splits by sequence, so that a weather frame stays on its sequence's side. Prefers half-size images."""
    index = _index(files.existing_directory(source))

    @functools.cache
    def rig(sequence: str, size: int) -> tuple[Camera, Size, float]:
        stated = next((s for s in (size, _HALF, _FULL) if sequence in index["calib", s]), None)
        if stated is None:
            raise InputError(f"{source}: has no calibration {sequence}.txt; it is in the dataset's calib archive")
        calibration = Calibration(index["calib", stated][sequence])
        # The dataset's full-size intrinsics are exactly twice its half-size ones.
        camera = Camera(*(value * size / stated for value in calibration.camera("P_rect_101")))
        height, width = (side * size // stated for side in calibration.size("S_rect_101"))
        # P_rect_103 implies twice the true baseline in the half-size files.
        return camera, (height, width), float(np.linalg.norm(calibration.matrix("T_103", 3)))

    def frame(name: str, sequence: str) -> Frame:
        size = _HALF if name in index["left-image", _HALF] else _FULL
        camera, pixels, baseline = rig(sequence, size)
        depth = next((index["depth-map", s][name] for s in (size, _HALF, _FULL) if name in index["depth-map", s]), None)
        right = index["right-image", size].get(name)
        truths = {DEPTH: Asset.depth(depth, 256)} if depth else {}
        views = {"right": ViewAsset.stereo(Asset.image(right), baseline)} if right else {}
        image = Asset.image(index["left-image", size][name])
        return Frame(
            name, sequence, camera, image, truths, views, size=pixels, truth_sizes=(_HALF / size, _FULL / size)
        )

    def split(which: str) -> Split:
        names = sorted(index["left-image", _HALF].keys() | index["left-image", _FULL].keys())
        pairs = ((name, name.partition("_")[0]) for name in names)
        frames = [
            frame(name, sequence) for name, sequence in pairs if (sequence in _TEST_SEQUENCES) == (which == "test")
        ]
        return Split(frames, _FRAMES[which], f"The rest are in the {which}-left-image archives.")

    truth_types = {DEPTH: "filtered LiDAR as camera z, from the depth-map archives"}
    return Dataset("drivingstereo", source, lazy_splits(split, _FRAMES), truth_types)
