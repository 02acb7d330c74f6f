"""Depth as coloured points in the camera's frame: x right, y down, z forward."""

import numpy as np

from depthjax.ops import Camera

_STEEPEST = np.tan(np.radians(88))  # A surface seen more edge-on than this is taken for a blurred depth edge.
_VERTEX = np.dtype([("xyz", "<f4", 3), ("rgb", "u1", 3)])


def flying(depth: np.ndarray, camera: Camera) -> np.ndarray:
    """The pixels that hang between two surfaces.

    A step to the next pixel moves depth / f sideways, so f times the step in log depth is the tangent of the angle
    between the surface's normal and the view. That makes the test independent of resolution.
    """
    log_depth, mask = np.log(depth), np.zeros(depth.shape, bool)
    for values, marked, focal in ((log_depth, mask, camera.fy), (log_depth.T, mask.T, camera.fx)):
        steep = np.abs(np.diff(values, axis=0)) * focal > _STEEPEST
        marked[1:] |= steep
        marked[:-1] |= steep
    return mask


def ply(
    image: np.ndarray,
    depth: np.ndarray,
    camera: Camera,
    *,
    skip_top: float = 0.0,
    unit: str = "m",
    trusted: np.ndarray | bool = True,
) -> bytes:
    """A binary PLY file, of the `trusted` pixels, without flying ones or the top `skip_top` share of the rows."""
    keep = ~flying(depth, camera) & trusted
    keep[: round(skip_top * len(depth))] = False
    rows, columns = (np.arange(side, dtype=np.float32) for side in depth.shape)
    vertices = np.empty(np.count_nonzero(keep), _VERTEX)
    for axis, ray in enumerate(((columns - camera.cx) / camera.fx, (rows[:, None] - camera.cy) / camera.fy, 1)):
        vertices["xyz"][:, axis] = (ray * depth)[keep]
        vertices["rgb"][:, axis] = image[..., axis][keep]  # Several times faster than masking whole pixels.
    header = [
        *("ply", "format binary_little_endian 1.0", f"comment x right, y down, z forward; unit {unit}"),
        f"element vertex {len(vertices)}",
        *(f"property float {axis}" for axis in "xyz"),
        *(f"property uchar {colour}" for colour in ("red", "green", "blue")),
        "end_header\n",
    ]
    return "\n".join(header).encode() + vertices.tobytes()
