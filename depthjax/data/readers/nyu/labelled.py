"""The official `nyu_depth_v2_labeled.mat`, an HDF5 file of 1,449 frames with its axes reversed."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import h5py
import numpy as np
import scipy.io

from depthjax import files, images
from depthjax.data.frames import Asset, Dataset, Split, lazy_splits
from depthjax.data.readers.nyu import kinect
from depthjax.data.split_lists import PublishedList
from depthjax.errors import InputError

FILE = "nyu_depth_v2_labeled.mat"
SPLITS = PublishedList.of_bts(
    "utils/splits.mat",
    "6e081404491a8bfba2f066beaa9713ef6046f9007aa5f799f2a350506a580cee",
    2626,
    "f35e4419c6753b5a",
    "7fc2ad57d74db651",
)
_FIELDS = {"raw": "rawDepths", "inpainted": "depths"}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except (OSError, KeyError) as error:
        raise InputError(f"{path}: cannot be read as {FILE}: {error}") from error


def _array(path: Path, field: str, index: int) -> np.ndarray:
    with _opened(path) as file:
        array = np.ascontiguousarray(file[field][index].T)
    return array if field == "images" else images.measured(array)


def find(folders: Sequence[Path]) -> list[Path]:
    """Each copy of the file."""
    return [folder / FILE for folder in folders if (folder / FILE).is_file()]


def _indices(table: Path, name: str) -> np.ndarray:
    """A split's frames, counted from 0."""
    try:
        lists = {key: x.ravel().astype(int) for key, x in scipy.io.loadmat(table).items() if key.endswith("Ndxs")}
        numbers = lists[f"{name}Ndxs"]
    except Exception as error:  # SciPy and zlib report a damaged file with half a dozen types.
        raise InputError(f"{table}: cannot read {name}Ndxs from it: {error!r}") from error
    if any((listed < 1).any() for listed in lists.values()):
        raise InputError(f"{table}: has a frame number below 1; count them from 1, as MATLAB does")
    return numbers - 1


def read(source: str, path: Path, split_dir: Path | None) -> Dataset:
    """Divides the frames by the official `splits.mat`. Names are 0-based indices, as in BTS and DenseDepth."""

    def split(name: str) -> Split:
        indices = _indices(SPLITS.locate(split_dir, path.parent, files.local(source)), name)
        frames = []
        with _opened(path) as file:
            for index in indices[indices < len(file["images"])].tolist():
                scene = "".join(map(chr, file[file["scenes"][0, index]][()].ravel())) if "scenes" in file else ""
                image, *depths = (
                    Asset(path, functools.partial(_array, path, f, index)) for f in ("images", *_FIELDS.values())
                )
                frames.append(kinect.frame(f"{index:05d}", scene, image, dict(zip(_FIELDS, depths, strict=True))))
        return Split(frames, len(indices), f"The whole {FILE} has the rest.", own_list=SPLITS.differs(indices))

    return Dataset("nyu", source, lazy_splits(split, kinect.SPLITS), kinect.RAW | kinect.INPAINTED)
