"""A user's own data: `ROOT/<split>/{left,right,depth}/<name>.*` and `ROOT/<split>/cameras.csv`."""

import collections
import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np

from depthjax import files, images, lens
from depthjax.data.camera_table import CameraRow, read_cameras
from depthjax.data.frames import DEPTH, Asset, Dataset, Frame, Split, ViewAsset
from depthjax.errors import InputError, abridge
from depthjax.ops import Camera
from depthjax.resizing import Size

_SIZE_TOLERANCE = 0.05  # KITTI's frames differ by 1%.


def _loose(name: str) -> str:
    """A name without what people and spreadsheets change: letter case, an extension, a number's outer zeros."""
    name = name.casefold()
    name = Path(name).stem if Path(name).suffix in images.image_suffixes() else name
    if re.fullmatch(r"\d+\.\d+", name):
        return name.strip("0").removesuffix(".")
    return name.lstrip("0") if name.isdigit() else name


def _rows_by_image(table: Path, stems: Collection[str]) -> tuple[dict[str, CameraRow], set[str], list[str]]:
    """Each image's row, the images that `*` covers, and the names in the table that have no image."""
    rows = read_cameras(table)
    general = rows.pop("*", None)
    similar = collections.defaultdict(list)
    for stem in stems:
        similar[_loose(stem)].append(stem)
    matched, absent = {name: row for name, row in rows.items() if name in stems}, []
    for name in (name for name in rows if name not in stems):
        candidates = [stem for stem in similar[_loose(name)] if stem not in rows]
        if len(candidates) > 1:
            raise InputError(f"{table}: the name {name!r} could mean any of {abridge(candidates)}")
        if not candidates:
            absent.append(name)
        elif matched.setdefault(candidates[0], rows[name]) != rows[name]:
            raise InputError(f"{table}: {name!r} and another row both mean {candidates[0]}, and their values differ")
    if general:
        return {stem: matched.get(stem, general) for stem in stems}, set(stems) - matched.keys(), absent
    if lacking := [stem for stem in stems if stem not in matched]:
        raise InputError(f"{table}: has no row for {abridge(lacking)}; add them, or a row named *")
    return matched, set(), absent


def _beside(folder: Path, suffixes: Collection[str], stems: Collection[str]) -> dict[str, Path]:
    """The files that go with the left images. None that was meant for one is passed over in silence."""
    if folder.is_symlink() and not folder.exists():
        raise InputError(f"{folder}: is a link to {folder.readlink()}, which does not exist")
    found = files.files_by_stem(folder, suffixes)
    for path in files.entries(folder):
        if (stem := files.normal_name(path.stem)) in stems and stem not in found:
            raise InputError(f"{path}: has a type that is not read here; save it as PNG")
    if stems and found and not any(stem in stems for stem in found):
        raise InputError(f"{folder}: no file has the name of a left image; it has {abridge(list(found), 3)}")
    return found


def _read_metric(path: Path, camera: Camera) -> np.ndarray:
    """Decodes an image whose metres follow its focal length, so that must be in pixels."""
    image = images.read_image(path)
    height, width = image.shape[:2]
    for name, focal, side in (("fx", camera.fx, width), ("fy", camera.fy, height)):
        if focal < (shortest := lens.focal_length(side, lens.FOV_RANGE_DEG[1])):
            raise InputError(
                f"{path}: is {width}x{height}, so its {name} in cameras.csv should be over {shortest:.1f} pixels, not "
                f"{focal:g}. {lens.FROM_MILLIMETRES} If it is normalised, multiply it by the image's size."
            )
    return image


def _shared_reader(first: Path) -> Callable[[Path, Camera], np.ndarray]:
    """`_read_metric` for the images under `*`, from `first` on. Its focal length fits crops, but no resized copies."""
    examples: list[tuple[Path, Size]] = []  # the first image decoded in each shape, and its size
    lock = threading.Lock()

    def check(path: Path, size: Size, camera: Camera) -> None:
        for other, other_size in examples:
            short, long = np.sort(size) / np.sort(other_size)
            if abs(short / long - 1) >= _SIZE_TOLERANCE:  # Another shape.
                continue
            if abs(long - 1) > _SIZE_TOLERANCE:
                raise InputError(
                    f"{path}: is {size[1]}x{size[0]} and {other.name} is {other_size[1]}x{other_size[0]}, but both "
                    "have the camera of the row *; give those of one size their own rows"
                )
            return
        if lens.suits_another_size(camera, size):
            raise InputError(
                f"{path}: is {size[1]}x{size[0]}, far from twice the cx and cy of the row *, {camera.cx:g} and "
                f"{camera.cy:g}. If it was resized, scale fx, fy, cx and cy too; if it is a crop, give it its own row"
            )
        examples.append((path, size))

    def load(path: Path, camera: Camera) -> np.ndarray:
        image = _read_metric(path, camera)
        with lock:
            if not examples:
                check(first, (image if path == first else images.read_image(first)).shape[:2], camera)
            check(path, image.shape[:2], camera)
        return image

    return load


def _split(folder: Path) -> Split:
    table = files.child(folder, "cameras.csv")
    left = files.files_by_stem(files.child(folder, "left"), images.image_suffixes())
    right = _beside(files.child(folder, "right"), images.image_suffixes(), left)
    depth = _beside(files.child(folder, "depth"), images.DEPTH_SUFFIXES, left)
    rows, covered, absent = _rows_by_image(table, left)
    frames = []
    shared = next((_shared_reader(path) for name, path in left.items() if name in covered), _read_metric)
    for name, path in left.items():
        row = rows[name]
        truths = {DEPTH: Asset.depth(depth[name], row.depth_scale, (8, 16))} if name in depth else {}
        views = {}
        if name in right:
            if row.baseline is None:
                raise InputError(f"{table}: gives no baseline_m for {name}, which has the right view {right[name]}")
            views["right"] = ViewAsset.stereo(Asset.image(right[name]), row.baseline)
        image = Asset.image(path)
        if row.metric:  # Without metres, the focal length hardly matters.
            load = shared if name in covered else _read_metric
            image = dataclasses.replace(image, load=functools.partial(load, path, row.camera))
        frames.append(Frame(name, row.scene, row.camera, image, truths, views, row.metric))
    absent = sorted({*absent, *depth.keys() - left.keys()})
    advice = f"{folder / 'left'} has no image for {abridge(absent)}." if absent else ""
    return Split(frames, len(frames) + len(absent), advice)


def read(source: str, split_dir: Path | None) -> Dataset:
    """Every directory below the root that has a `left` directory is a split."""
    root = files.existing_directory(source)
    folders = [folder for folder in files.entries(root) if folder.is_dir() and files.child(folder, "left").is_dir()]
    if not folders:
        hint = f"; give its parent, {root.parent}" if files.child(root, "left").is_dir() else ""
        raise InputError(f"{source}: has no split, such as train/left/ with train/cameras.csv{hint}")
    splits = {folder.name.lower(): functools.cache(functools.partial(_split, folder)) for folder in folders}
    tables = (files.child(folder, "cameras.csv") for folder in folders)
    return Dataset("folder", source, splits, settings=tuple(table for table in tables if table.exists()))
