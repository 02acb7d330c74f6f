"""The focal length of a user's image, in its own pixels, and where it came from."""

import dataclasses
import math

import numpy as np
from PIL import ExifTags, Image

from depthjax.errors import InputError
from depthjax.resizing import Size

FOV_RANGE_DEG = (2.0, 140.0)  # Across the longer side. Wider lenses are not pinholes; longer ones are telescopes.
_FILM_DIAGONAL_MM = math.hypot(36, 24)
_MM_PER_UNIT = {2: 25.4, 3: 10.0, 4: 1.0}  # EXIF's FocalPlaneResolutionUnit.


@dataclasses.dataclass(frozen=True)
class Focal:
    """A focal length in pixels of the upright image."""

    pixels: float
    source: str


def _bounds(size: Size) -> tuple[float, float]:
    longest, shortest = (max(size) / 2 / math.tan(math.radians(fov) / 2) for fov in FOV_RANGE_DEG)
    return shortest, longest


def _positive(value: object) -> float | None:
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return None
    return number if 0 < number < math.inf else None


def exif_focal(image: Image.Image) -> float | None:
    """The focal length that an image's EXIF implies, unless it is absent or implausible."""
    tags, tag = image.getexif().get_ifd(ExifTags.IFD.Exif), ExifTags.Base
    millimetres, density = _positive(tags.get(tag.FocalLength)), _positive(tags.get(tag.FocalPlaneXResolution))
    recorded = max(_positive(tags.get(side)) or 0 for side in (tag.ExifImageWidth, tag.ExifImageHeight))
    unit = _MM_PER_UNIT.get(tags.get(tag.FocalPlaneResolutionUnit, 2))
    if equivalent := _positive(tags.get(tag.FocalLengthIn35mmFilm)):
        pixels = equivalent / _FILM_DIAGONAL_MM * math.hypot(*image.size)
    elif millimetres and density and unit:
        # The density is that of the recorded size, and the file may have been scaled since.
        pixels = millimetres * density / unit * (max(image.size) / recorded if recorded else 1)
    else:
        return None
    shortest, longest = _bounds(image.size)
    return pixels if shortest <= pixels <= longest else None


def choose_focal(
    size: Size, *, focal_px: float | None, fov_deg: float | None, exif: float | None, training_focal_per_width: float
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
        return Focal(size[1] / 2 / math.tan(math.radians(fov_deg) / 2), "fov_deg")
    if focal_px is not None:
        shortest, longest = _bounds(size)
        if not shortest <= focal_px <= longest:
            raise InputError(
                f"a focal length of {focal_px:g} pixels is implausible for a {size[1]}x{size[0]} image, which allows "
                f"{shortest:.0f} to {longest:.0f}. If it is in millimetres: pixels = millimetres * image width / "
                "sensor width."
            )
        return Focal(float(focal_px), "focal_px")
    return Focal(exif, "exif") if exif else Focal(training_focal_per_width * size[1], "training_fov")
