"""The focal lengths that a pinhole camera plausibly has, in pixels."""

import math

from depthjax.resizing import Size

FOV_RANGE_DEG = (2.0, 140.0)  # Across the longer side. Wider lenses are not pinholes; longer ones are telescopes.
FROM_MILLIMETRES = "If it is in millimetres: pixels = millimetres * image width / sensor width."


def focal_length(side: float, fov_deg: float) -> float:
    """The focal length at which `side` pixels span this angle."""
    return side / 2 / math.tan(math.radians(fov_deg) / 2)


def focal_bounds(size: Size) -> tuple[float, float]:
    """The shortest and the longest for an image of this size."""
    longest, shortest = (focal_length(max(size), fov) for fov in FOV_RANGE_DEG)
    return shortest, longest
