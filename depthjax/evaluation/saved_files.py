"""Saved depth maps, and what `predict` recorded about those that it wrote."""

import contextlib
import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from depthjax import files, images
from depthjax.data.frames import Asset
from depthjax.errors import InputError, abridge
from depthjax.storage import records

log = logging.getLogger(__name__)


def depth_files(directory: files.PathLike, *, prefer_npy: bool = False) -> dict[str, Path]:
    """With `prefer_npy`, a PNG beside a `.npy` of its name is taken for a rounded copy, unless it superseded that."""
    folder = files.existing_directory(directory)
    if prefer_npy:
        pngs, arrays = (files.files_by_stem(folder, (suffix,)) for suffix in (".png", ".npy"))
        found = pngs | {stem: p for stem, p in arrays.items() if not (stem in pngs and records.is_superseded(p))}
    else:
        found = files.files_by_stem(folder, images.DEPTH_SUFFIXES)
    beside = {stem + records.ENDINGS["uncertainty"] for stem in found}
    found = {stem: path for stem, path in found.items() if path.name not in beside}
    if not found:
        raise InputError(f"{directory}: has no .npy or .png files")
    return found


def _notes(path: Path) -> dict[str, str]:
    """A PNG's text."""
    if path.suffix.lower() != ".png":
        return {}
    with images.opened(path) as image:
        return {str(key): value for key, value in image.info.items() if isinstance(value, str)}


def read(path: Path, scale: float | None) -> np.ndarray:
    """Metres. A PNG that states its own scale need not share `scale` with the other files."""
    with contextlib.suppress(KeyError, ValueError):
        scale = stated if 0 < (stated := float(_notes(path)["depth_scale"])) < np.inf else scale
    return images.read_depth_values(path, scale, bits=(16,))


def truth(path: Path, scale: float | None) -> Asset:
    """A file of truth, which may itself be another model's prediction."""
    return Asset(path, lambda: images.measured(read(path, scale)))


def is_relative(path: Path) -> bool:
    """Whether this is a relative model's output."""
    if unit := _notes(path).get("unit"):
        return unit == images.depth_unit(metric=False)
    return records.is_relative(path)


def warn_of_several_models(paths: Iterable[Path]) -> None:
    """An interrupted `predict` leaves an earlier model's outputs beside its own. Folds of a study differ on purpose."""
    examples = {weights: path for path in paths if (weights := records.weights_of(path))}
    if len(examples) > 1:
        names = abridge([str(path) for path in examples.values()])
        log.warning(f"These scores mix the predictions of {len(examples)} models; {names} each come from another")
