"""The focal length of a user's image, in its own pixels, and where it came from."""

import dataclasses
import math
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from depthjax.errors import InputError
from depthjax.lens import FOV_RANGE_DEG, FROM_MILLIMETRES, focal_bounds, focal_length
from depthjax.resizing import Size

_FILM_DIAGONAL_MM = math.hypot(36, 24)
_FULL_FRAME_MM = 35.0  # A sensor's longer side, at least.
_SAME_SHAPE = 0.02  # Raw converters trim a few rows and columns.
_SIDES = ExifTags.Base.ExifImageWidth, ExifTags.Base.ExifImageHeight
_MM_PER_UNIT = {2: 25.4, 3: 10.0, 4: 1.0}  # EXIF's FocalPlaneResolutionUnit.


@dataclasses.dataclass(frozen=True)
class Focal:
    """A focal length in pixels of the upright image."""

    pixels: float
    source: str
    doubt: str = ""  # why it is only a guess

    def require_certain(self) -> None:
        """Refuses a guess, on which metres would depend."""
        if self.doubt:
            raise InputError(f"{self.doubt}; give --focal-px or --fov-deg (focal_px or fov_deg in Python)")


def _positive(value: object) -> float | None:
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return None
    return number if 0 < number < math.inf else None


def _recorded_size(tags: dict[int, Any], size: tuple[int, int]) -> tuple[float, float]:
    """The width and height that the camera wrote. If it left one out, the shape is that of the file's `size`."""
    width, height = (_positive(tags.get(side)) for side in _SIDES)
    if width and height:
        return width, height
    ratio = (width or height or max(size)) / max(size)
    return size[0] * ratio, size[1] * ratio


def _resizing(recorded: tuple[float, float], size: tuple[int, int]) -> tuple[float, bool]:
    """The factor by which a photo, perhaps turned, has been resized, and whether a crop leaves that certain."""
    (short, long), (old_short, old_long) = sorted(size), sorted(recorded)
    if abs(short - long * old_short / old_long) <= 1 + _SAME_SHAPE * short:
        return long / old_long, True
    kept_a_side = short == old_short or long == old_long or size[0] == recorded[0] or size[1] == recorded[1]
    return (1.0, True) if kept_a_side else (long / old_long, False)


def exif_focal(image: Image.Image) -> Focal | None:
    """The focal length that an image's EXIF implies, unless it is absent or implausible."""
    tags, tag = image.getexif().get_ifd(ExifTags.IFD.Exif), ExifTags.Base
    millimetres, density = _positive(tags.get(tag.FocalLength)), _positive(tags.get(tag.FocalPlaneXResolution))
    unit = _MM_PER_UNIT.get(tags.get(tag.FocalPlaneResolutionUnit, 2))
    recorded = _recorded_size(tags, image.size)
    factor, certain = _resizing(recorded, image.size)
    doubt = "" if certain else f"was cropped from {recorded[0]:g}x{recorded[1]:g} to {image.width}x{image.height} and"
    if equivalent := _positive(tags.get(tag.FocalLengthIn35mmFilm)):
        pixels = factor * equivalent / _FILM_DIAGONAL_MM * math.hypot(*recorded)
    elif millimetres and density and unit:
        pixels = factor * millimetres * density / unit
        # Some editors drop the recorded size. Shrinking implies a smaller sensor, so a full frame has not shrunk.
        if not any(_positive(tags.get(side)) for side in _SIDES) and max(image.size) / density * unit < _FULL_FRAME_MM:
            doubt = "has lost the size that its camera recorded, and was"
    else:
        return None
    doubt = doubt and f"{doubt} perhaps resized, so EXIF does not give its focal length"
    shortest, longest = focal_bounds(image.size)
    return Focal(pixels, "exif", doubt) if shortest <= pixels <= longest else None


def choose_focal(
    size: Size, *, focal_px: float | None, fov_deg: float | None, exif: Focal | None, training_focal_per_width: float
) -> Focal:
    """From the user's argument, else EXIF, else the training camera's horizontal field of view."""
    if focal_px is not None and fov_deg is not None:
        raise InputError("give either a focal length or a field of view, not both")
    if any(np.ndim(value) for value in (focal_px, fov_deg) if value is not None):
        raise InputError("one image takes one focal length, and all images one field of view; give a plain number")
    if fov_deg is not None:
        if not FOV_RANGE_DEG[0] <= fov_deg <= FOV_RANGE_DEG[1]:
            raise InputError(
                f"a field of view of {fov_deg:g} is implausible; give the horizontal one in degrees, from "
                f"{FOV_RANGE_DEG[0]:g} to {FOV_RANGE_DEG[1]:g}"
            )
        return Focal(focal_length(size[1], fov_deg), "fov_deg")
    if focal_px is not None:
        shortest, longest = focal_bounds(size)
        if not shortest <= focal_px <= longest:
            raise InputError(
                f"a focal length of {focal_px:g} pixels is implausible for a {size[1]}x{size[0]} image, which allows "
                f"{shortest:.0f} to {longest:.0f}. {FROM_MILLIMETRES}"
            )
        return Focal(float(focal_px), "focal_px")
    return exif or Focal(training_focal_per_width * size[1], "training_fov")
