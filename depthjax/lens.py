"""Which pinhole cameras are plausible for an image. Lengths are pixels."""

import math

from depthjax.ops import Camera
from depthjax.resizing import Size

FOV_RANGE_DEG = (2.0, 140.0)  # Across the longer side. Wider lenses are not pinholes; longer ones are telescopes.
FROM_MILLIMETRES = "If it is in millimetres: pixels = millimetres * image width / sensor width."
_OFF_CENTRE = 1.25  # Cutting off sky or a bonnet moves the principal point further, but along one axis.


def focal_length(side: float, fov_deg: float) -> float:
    """The focal length at which `side` pixels span this angle."""
    return side / 2 / math.tan(math.radians(fov_deg) / 2)


def focal_bounds(size: Size) -> tuple[float, float]:
    """The shortest and the longest focal length for an image of this size."""
    longest, shortest = (focal_length(max(size), fov) for fov in FOV_RANGE_DEG)
    return shortest, longest


def suits_another_size(camera: Camera, size: Size) -> bool:
    """Whether the principal point is off centre as it would be had the image been resized, and its camera not."""
    factors = (2 * camera.cy + 1) / size[0], (2 * camera.cx + 1) / size[1]
    return min(factors) > _OFF_CENTRE or max(factors) < 1 / _OFF_CENTRE
