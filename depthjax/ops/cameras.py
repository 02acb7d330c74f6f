"""Pinhole cameras and rigid poses, as pytrees.

Fields carry the batch axes, or none. Methods that take points expect them on a grid, `[..., H, W, 2 or 3]`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

# Accelerators round the inputs of a float32 product by default, which would move a point by centimetres.
EXACT = jax.lax.Precision.HIGHEST
NEAREST_Z = 1e-3
_FLIP = np.array([-1, 1, 1], np.float32)


def over_grid(value: ArrayLike) -> jax.Array:
    """Reshapes one value per image, `[...]`, to broadcast against `[..., H, W]`."""
    return jnp.asarray(value, jnp.float32)[..., None, None]


def at_least_float32(x: jax.Array) -> jax.Array:
    """For positions and sums. Half precision moves a projection by a pixel, and rounds terms that nearly cancel."""
    return jnp.asarray(x, jnp.result_type(x, jnp.float32))


def pixel_grid(height: int, width: int) -> jax.Array:
    """The (x, y) position of every pixel, `[H, W, 2]`."""
    return jnp.stack(jnp.meshgrid(jnp.arange(width), jnp.arange(height)), -1).astype(jnp.float32)


class Camera(NamedTuple):
    """Intrinsics in pixels. Fields may be floats, NumPy arrays or JAX arrays."""

    fx: Any
    fy: Any
    cx: Any
    cy: Any

    @classmethod
    def centred(cls, focal_px: Any, height: int, width: int) -> "Camera":
        """Square pixels, with the principal point in the middle of the image."""
        return cls(focal_px, focal_px, (width - 1) / 2, (height - 1) / 2)

    def resized(self, scale_x: Any, scale_y: Any) -> "Camera":
        """The camera of the image after resizing it."""
        cx, cy = (self.cx + 0.5) * scale_x - 0.5, (self.cy + 0.5) * scale_y - 0.5
        return Camera(self.fx * scale_x, self.fy * scale_y, cx, cy)

    def cropped(self, left: Any, top: Any) -> "Camera":
        """The camera of the image after removing columns on the left and rows on top; negative values pad."""
        return self._replace(cx=self.cx - left, cy=self.cy - top)

    def mirrored(self, width: int) -> "Camera":
        """The camera of the image after reversing its columns."""
        return self._replace(cx=width - 1 - self.cx)

    def unproject(self, depth: jax.Array) -> jax.Array:
        """The point `[..., H, W, 3]` that each pixel of a depth map sees."""
        fx, fy, cx, cy = map(over_grid, self)
        pixels, depth = pixel_grid(*depth.shape[-2:]), at_least_float32(depth)
        x, y = (pixels[..., 0] - cx) / fx * depth, (pixels[..., 1] - cy) / fy * depth
        return jnp.stack(jnp.broadcast_arrays(x, y, depth), -1)

    def project(self, points: jax.Array) -> jax.Array:
        """The pixel position `[..., H, W, 2]` of each point. It is finite but meaningless behind the camera."""
        fx, fy, cx, cy = map(over_grid, self)
        points = at_least_float32(points)
        z = jnp.maximum(points[..., 2], NEAREST_Z)
        return jnp.stack([fx * points[..., 0] / z + cx, fy * points[..., 1] / z + cy], -1)


class Pose(NamedTuple):
    """The map x -> rotation @ x + translation, from the reference camera's frame to another's, in metres."""

    rotation: Any  # [..., 3, 3]
    translation: Any  # [..., 3]

    @classmethod
    def stereo(cls, baseline: ArrayLike) -> "Pose":
        """To a rectified camera `baseline` metres to the right."""
        translation = jnp.asarray(baseline, jnp.float32)[..., None] * jnp.array([-1.0, 0.0, 0.0])
        return cls(jnp.broadcast_to(jnp.eye(3), (*translation.shape, 3)), translation)

    @classmethod
    def from_rotation_vector(cls, vector: jax.Array, translation: jax.Array) -> "Pose":
        """From an axis scaled by its angle in radians, by Rodrigues' formula."""
        vector = at_least_float32(vector)
        # The offset keeps the root's gradient finite at zero, where both sincs are flat.
        angle = jnp.sqrt(jnp.sum(vector**2, -1) + 1e-12)[..., None, None]
        cross = jnp.cross(jnp.eye(3), vector[..., None, :])
        squared = jnp.matmul(cross, cross, precision=EXACT)
        rotation = jnp.eye(3) + jnp.sinc(angle / jnp.pi) * cross + jnp.sinc(angle / (2 * jnp.pi)) ** 2 / 2 * squared
        return cls(rotation, translation)

    @property
    def baseline(self) -> Any:
        """How far to the right the other camera of a rectified pair lies."""
        return -self.translation[..., 0]

    def apply(self, points: jax.Array) -> jax.Array:
        """Moves points `[..., H, W, 3]` into the other camera's frame."""
        rotated = jnp.einsum("...ij,...hwj->...hwi", self.rotation, points, precision=EXACT)
        return rotated + self.translation[..., None, None, :]

    def inverse(self) -> "Pose":
        """The map from the other camera back to the reference."""
        rotation = jnp.swapaxes(self.rotation, -1, -2)
        return Pose(rotation, -jnp.einsum("...ij,...j->...i", rotation, self.translation, precision=EXACT))

    def mirrored(self) -> "Pose":
        """The pose between the two images after reversing the columns of both. It negates a stereo baseline."""
        return Pose(self.rotation * _FLIP[:, None] * _FLIP, self.translation * _FLIP)
