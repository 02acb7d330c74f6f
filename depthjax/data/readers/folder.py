"""A user's own data: `ROOT/<split>/{left,right,depth}/<name>.*` and `ROOT/<split>/cameras.csv`."""

import collections
import functools
from collections.abc import Collection
from pathlib import Path

from depthjax import files, images
from depthjax.data.camera_table import CameraRow, read_cameras
from depthjax.data.frames import DEPTH, Asset, Dataset, Frame, Split, ViewAsset
from depthjax.errors import InputError, abridge


def _loose(name: str) -> str:
    """A name without what people and spreadsheets change: letter case, an extension, a number's leading zeros."""
    name = name.casefold()
    name = Path(name).stem if Path(name).suffix in images.image_suffixes() else name
    return name.lstrip("0") if name.isdigit() else name


def _rows_by_image(table: Path, stems: Collection[str]) -> tuple[dict[str, CameraRow], list[str]]:
    """Each image's row, and the names in the table that have no image."""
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
        if candidates:
            matched[candidates[0]] = rows[name]
        else:
            absent.append(name)
    if general:
        return {stem: matched.get(stem, general) for stem in stems}, absent
    if lacking := [stem for stem in stems if stem not in matched]:
        raise InputError(f"{table}: has no row for {abridge(lacking)}; add them, or a row named *")
    return matched, absent


def _split(folder: Path) -> Split:
    table = files.child(folder, "cameras.csv")
    left, right = (
        files.files_by_stem(files.child(folder, side), images.image_suffixes()) for side in ("left", "right")
    )
    depth = files.files_by_stem(files.child(folder, "depth"), images.DEPTH_SUFFIXES)
    rows, absent = _rows_by_image(table, left)
    frames = []
    for name, path in left.items():
        row = rows[name]
        truths = {DEPTH: Asset.depth(depth[name], row.depth_scale, (8, 16))} if name in depth else {}
        views = {}
        if name in right:
            if row.baseline is None:
                raise InputError(f"{table}: gives no baseline_m for {name}, which has the right view {right[name]}")
            views["right"] = ViewAsset.stereo(Asset.image(right[name]), row.baseline)
        frames.append(Frame(name, row.scene, row.camera, Asset.image(path), truths, views, row.metric))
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
