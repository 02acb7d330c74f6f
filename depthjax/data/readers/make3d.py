"""Make3D: upright photographs, with a laser scan on a 55x305 grid that is stretched over the whole picture."""

import functools
import re
from pathlib import Path

import numpy as np
import scipy.io

from depthjax import files, images
from depthjax.data.frames import DEPTH, Asset, Dataset, Frame, Split, lazy_splits
from depthjax.errors import InputError
from depthjax.ops import Camera

_FRAMES = {"train": 400, "test": 134}
_ARCHIVES = {"train": "Train400Img.tar.gz", "test": "Test134.tar.gz"}
_FOLDERS = {"train": re.compile("train400(?!.*test)"), "test": re.compile("(test134|gridlaserdata)(?!.*train)")}
_TRUTH_TYPES = {
    DEPTH: "the laser scan as camera z, from Train400Depth.tgz and Test134Depth.tar.gz",
    "ray_length": "the laser scan as ray length, from Train400Depth.tgz and Test134Depth.tar.gz",
}
_CHANNELS = {DEPTH: 2, "ray_length": 3}
_NO_RETURN_M = 80.0
_FOCAL_PER_WIDTH = 2266 / 1704  # An estimate from EXIF; the dataset has no calibration.


def _scan(path: Path, channel: int) -> np.ndarray:
    try:
        grid = scipy.io.loadmat(path)["Position3DGrid"]
    except Exception as error:  # SciPy and zlib report a damaged file with half a dozen types.
        raise InputError(f"{path}: cannot read Position3DGrid from it: {error!r}") from error
    if grid.shape != (55, 305, 4):
        raise InputError(f"{path}: its grid has shape {grid.shape}, and Make3D's is (55, 305, 4)")
    return images.measured(np.where(grid[..., 3] < _NO_RETURN_M, grid[..., channel], 0))


def _by_id(folders: list[Path], prefix: str, suffix: str) -> dict[str, Path]:
    found = files.merged_by_stem(folders, (suffix,))
    return {stem.removeprefix(prefix): path for stem, path in found.items() if stem.startswith(prefix)}


def read(source: str, split_dir: Path | None) -> Dataset:
    """Joins photographs and scans by id. The innermost archive's directory around either decides a frame's split."""
    root = files.existing_directory(source)
    folders = list(files.directories(root, 3))
    photos, scans = _by_id(folders, "img-", ".jpg"), _by_id(folders, "depth_sph_corr-", ".mat")

    def is_test(name: str) -> bool:
        paths = (path.relative_to(root.parent) for path in (photos[name], scans.get(name)) if path)
        archives = [
            (level, split == "test")
            for path in paths
            for level, part in enumerate(path.parts)
            for split, pattern in _FOLDERS.items()
            if pattern.match(part.lower()) or (level and part.lower() == split)
        ]
        return max(archives, default=(0, False))[1]

    def frame(name: str) -> Frame:
        with images.opened(photos[name]) as photo:
            width, height = sorted(photo.size)
        channels = _CHANNELS if name in scans else {}
        truths = {kind: Asset(scans[name], functools.partial(_scan, scans[name], c)) for kind, c in channels.items()}
        camera = Camera.centred(_FOCAL_PER_WIDTH * width, height, width)
        # Ids are SITE-p-ANGLE, and the views of one site overlap.
        scene = name.partition("-p-")[0]
        return Frame(name, scene, camera, Asset.image(photos[name]), truths, size=(height, width), truth_sizes=())

    def split(which: str) -> Split:
        frames = [frame(name) for name in sorted(photos) if is_test(name) == (which == "test")]
        if which == "train" and len(frames) > _FRAMES[which]:
            raise InputError(
                f"{source}: has {len(frames)} training frames, and Make3D has {_FRAMES[which]}, so test frames may be "
                "among them. Keep those in a directory called Test134."
            )
        return Split(frames, _FRAMES[which], f"The rest are in {_ARCHIVES[which]}.")

    return Dataset("make3d", source, lazy_splits(split, _FRAMES), _TRUTH_TYPES)
