"""Saved depth maps, and what `predict` recorded about those that it wrote."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from depthjax import files, images
from depthjax.errors import InputError


def _recorded(path: Path, holds: Callable[[Any], bool]) -> bool:
    """Whether `holds` for the record with this file's stem, and that lists the file as it now is."""
    with contextlib.suppress(InputError, KeyError, TypeError):  # It has no record, or that is another program's.
        record = files.read_json(path.with_suffix(".json"))
        return holds(record) and record["sha256"][path.name] == files.digest(path)
    return False


def _superseded(array: Path) -> bool:
    """Whether a later prediction, perhaps by another model, wrote a PNG and left this `.npy`."""
    png = array.with_suffix(".png").name
    return _recorded(array, lambda record: png in record["outputs"] and array.name not in record["outputs"])


def depth_files(directory: files.PathLike, *, prefer_npy: bool = False) -> dict[str, Path]:
    """With `prefer_npy`, a PNG beside a `.npy` of its name is taken for a rounded copy, unless it superseded that."""
    folder = files.existing_directory(directory)
    if prefer_npy:
        pngs, arrays = (files.files_by_stem(folder, (suffix,)) for suffix in (".png", ".npy"))
        found = pngs | {stem: path for stem, path in arrays.items() if not (stem in pngs and _superseded(path))}
        beside = {stem + files.UNCERTAINTY_ENDING for stem in found}
        found = {stem: path for stem, path in found.items() if path.name not in beside}
    else:
        found = files.files_by_stem(folder, images.DEPTH_SUFFIXES)
    if not found:
        raise InputError(f"{directory}: has no .npy or .png files")
    return found


def _notes(path: Path) -> dict[str, str]:
    """A PNG's text."""
    if path.suffix.lower() != ".png":
        return {}
    with images.opened(path) as image:
        return {str(key): value for key, value in image.info.items() if isinstance(value, str)}


def read_prediction(path: Path, scale: float | None) -> np.ndarray:
    """Metres. A PNG that states its own scale need not share `scale` with the truth."""
    with contextlib.suppress(KeyError, ValueError):
        scale = stated if 0 < (stated := float(_notes(path)["depth_scale"])) < np.inf else scale
    return images.read_depth_values(path, scale, bits=(16,))


def is_relative(path: Path) -> bool:
    """Whether this is a relative model's output. A record's units are not those of its earlier outputs."""
    if unit := _notes(path).get("unit"):
        return unit == "(relative)"
    return _recorded(path, lambda record: record["units"] == "relative" and path.name in record["outputs"])
