"""Supervision from a rectified stereo pair alone: the second view, warped by the depth, should look like the first.

Images are `[B, H, W, 3]` in [0, 1], and depth is `[B, H, W]` in metres.
"""

import jax
import jax.numpy as jnp

from depthjax import ops
from depthjax.ops.cameras import over_grid
from depthjax.ops.sampling import within
from depthjax.views import View

_STRUCTURE_SHARE = 0.85  # of SSIM against L1, as in Godard et al. (2017)
_SMOOTHNESS = 0.01
_NARROWEST = 48  # The pyramid halves down to this width, where a typical disparity is about a pixel.


def _window_mean(x: jax.Array) -> jax.Array:
    """Over 3x3 pixels."""
    x = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], mode="edge")
    x = x[:, :-2] + x[:, 1:-1] + x[:, 2:]
    return (x[:, :, :-2] + x[:, :, 1:-1] + x[:, :, 2:]) / 9


def appearance_error(a: jax.Array, b: jax.Array) -> jax.Array:
    """`[B, H, W]`: structural dissimilarity (Wang et al., 2004), mixed with L1."""
    mean_a, mean_b, squares, product = jnp.split(_window_mean(jnp.concatenate([a, b, a**2 + b**2, a * b], -1)), 4, -1)
    means, cross = mean_a**2 + mean_b**2, mean_a * mean_b
    ssim = (2 * cross + 0.01**2) * (2 * (product - cross) + 0.03**2) / (means + 0.01**2) / (squares - means + 0.03**2)
    return (_STRUCTURE_SHARE * (1 - ssim) / 2 + (1 - _STRUCTURE_SHARE) * jnp.abs(a - b)).mean(-1)


def visible(disparity: jax.Array) -> jax.Array:
    """The pixels that the second camera sees: inside its frame, and with no nearer pixel landing on or past them."""
    width = disparity.shape[-1]
    landing = jnp.arange(width) - disparity

    def unhidden(place: jax.Array) -> jax.Array:
        """Whether all later pixels land over half a pixel further on, as they do along any smooth surface."""
        later = jnp.concatenate([place[..., 1:], jnp.full_like(place[..., :1], jnp.inf)], -1)
        return jax.lax.cummin(later, place.ndim - 1, reverse=True) > place + 0.5

    # A second camera on the left is the mirror image of one on the right.
    return within(landing, width) & jnp.where(
        disparity > 0, unhidden(landing), unhidden(-landing[..., ::-1])[..., ::-1]
    )


def roughness(log_depth: jax.Array, image: jax.Array) -> jax.Array:
    """`[B, H, W]`: the steps in log depth to the next row and column, forgiven where the image has an edge."""

    def step(x: jax.Array, axis: int) -> jax.Array:
        return jnp.abs(jnp.diff(x, axis=axis, append=jax.lax.slice_in_dim(x, -1, None, axis=axis)))

    down, across = (step(log_depth, axis) * jnp.exp(-step(image, axis).sum(-1)) for axis in (1, 2))
    return down + across


def _halved(x: jax.Array) -> jax.Array:
    """The mean of each 2x2 block; an odd last row or column is dropped."""
    batch, height, width, *rest = x.shape
    return x[:, : height // 2 * 2, : width // 2 * 2].reshape(batch, height // 2, 2, width // 2, 2, *rest).mean((2, 4))


def stereo_error(depth: jax.Array, image: jax.Array, camera: ops.Camera, view: View, wanted: jax.Array) -> jax.Array:
    """`[B]`: each image's mean error over its `wanted` pixels `[B, H, W]`, averaged over a pyramid.

    The gradient of a warp sees one pixel to each side, so coarse levels find the match and fine ones sharpen it.
    """
    disparity = over_grid(camera.fx * view.pose.baseline) / depth
    weight = (wanted & visible(jax.lax.stop_gradient(disparity))).astype(jnp.float32)
    smooth = (roughness(jnp.log(depth), image) * wanted).mean((1, 2))
    other, levels = view.image, []
    while True:
        xy = ops.pixel_grid(*image.shape[1:3]) - jnp.stack([disparity, jnp.zeros_like(disparity)], -1)
        error = appearance_error(image, ops.bilinear_sample(other, xy, padding="edge"))
        # Over a fixed count, so that nothing is gained by making few pixels visible.
        levels.append((error * weight).mean((1, 2)))
        if image.shape[2] < 2 * _NARROWEST or image.shape[1] < 2:
            return jnp.stack(levels).mean(0) + _SMOOTHNESS * smooth
        image, other, weight, disparity = map(_halved, (image, other, weight, disparity / 2))
