"""Resampling another view into the reference view, and the cost of a match (V2Depth, Eq. 5; PMPNet, Eq. 1)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from depthjax.ops.cameras import NEAREST_Z, Camera, Pose
from depthjax.ops.sampling import as_float, bilinear_sample, precision_for, sample_rows, shift_matrices, within


def warp(
    source: jax.Array, depth: jax.Array, camera: Camera, pose: Pose, *, source_camera: Camera | None = None
) -> tuple[jax.Array, jax.Array]:
    """What `source` shows at the point that each reference pixel sees.

    Args:
      source: the other view, `[..., H', W', C]`.
      depth: of the reference view, `[..., H, W]`; 0, NaN or infinity means unknown.
      camera: of the reference view, and of the source unless `source_camera` is given.
      pose: from the reference camera to the source camera.

    Returns:
      The warped view `[..., H, W, C]`, and a mask `[..., H, W]` of known points that fall inside the source.
    """
    depth = jnp.where(jnp.isfinite(depth), depth, 0)  # Masking the result would still leave NaN in the gradient.
    points = pose.apply(camera.unproject(depth))
    xy = (source_camera or camera).project(points)
    if xy.ndim < source.ndim:  # Or the rows of one depth map would be taken for the sources' batch.
        xy = jnp.broadcast_to(xy, (*source.shape[:-3], *xy.shape[-3:]))
    seen = (depth > 0) & (points[..., 2] > NEAREST_Z)
    inside = within(xy[..., 0], source.shape[-2]) & within(xy[..., 1], source.shape[-3])
    return jnp.where(seen[..., None], bilinear_sample(source, xy), 0), seen & inside


def warp_rows(source: jax.Array, disparity: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`warp` for a rectified pair, with `disparity` = fx * baseline / depth `[..., H, W]` in pixels."""
    x = jnp.arange(disparity.shape[-1], dtype=jnp.float32) - disparity
    return sample_rows(source, x), within(x, source.shape[-2])


def _guarded_root(x: jax.Array) -> jax.Array:
    """The root has no finite gradient at a perfect match, so it never sees one."""
    return jnp.where(x == 0, 0.0, jnp.sqrt(jnp.where(x == 0, 1.0, x)))


_root = jax.custom_jvp(jnp.sqrt)  # Without the guard, a GPU takes it in the kernel that sums the squares.
_root.defjvp(functools.partial(jax.jvp, _guarded_root))


def cost_map(reference: jax.Array, warped: jax.Array, *, per_channel: bool = False) -> jax.Array:
    """The L2 distance between two feature maps `[..., H, W, 1]`, or their squared difference `[..., H, W, C]`."""
    squared = jnp.square(warped.astype(jnp.float32) - reference.astype(jnp.float32))
    if per_channel:
        return squared
    return _root(squared.sum(-1, keepdims=True))


def correlation_volume(reference: jax.Array, other: jax.Array, shifts: int | jax.Array) -> jax.Array:
    """`[..., H, W, S]`: the mean over channels of `reference` at column x times `other` at x - shift.

    Both are `[..., H, W, C]`. `shifts` is `[S]` in pixels, whole or not, or a static count for 0, 1, ... A column
    past the edge is clamped to it. The result is float32.
    """
    if reference.shape != other.shape:
        raise ValueError(f"both feature maps must have one shape, not {reference.shape} and {other.shape}")
    reference, other = as_float(reference), as_float(other)
    shifts = as_float(jnp.asarray(shifts) if np.ndim(shifts) else jnp.arange(shifts))
    options: dict[str, Any] = {"precision": precision_for(other), "preferred_element_type": jnp.float32}
    # Interpolation is linear, so it can follow the product, and the shifted features are never stored.
    pairs = jnp.einsum("...xc,...uc->...xu", reference, other, **options) / reference.shape[-1]
    return jnp.einsum("...xu,xsu->...xs", pairs, shift_matrices(-shifts, other.shape[-2]), **options)
