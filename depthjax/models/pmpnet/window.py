"""The deformable support window (section III-B), and the blend of depth over it (Eq. 4)."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from depthjax import ops
from depthjax.models.layers import conv, default_init, small_init
from depthjax.ops.deformable import tap_positions


class SupportWindow(nn.Module):
    """A 3x3 deformable convolution whose centre stays put, which leaves the paper's eight offsets."""

    features: int
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the features, and the (x, y) of the eight neighbours, `[B, H, W, 8, 2]`."""
        before, after = jnp.split(conv(16, 3, self.dtype, kernel_init=small_init, name="offsets")(x), 2, -1)
        offsets = jnp.concatenate([before, jnp.zeros_like(before[..., :2]), after], -1)
        kernel = self.param("kernel", default_init, (3, 3, x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        features = ops.deform_conv2d(x, offsets, kernel.astype(self.dtype), padding=1) + bias.astype(self.dtype)
        points = tap_positions(offsets, (3, 3), padding=1)[..., 0, :, :]
        return features, jnp.concatenate([points[..., :4, :], points[..., 5:, :]], -2)


def blend_over_window(depth: jax.Array, points: jax.Array, alpha: jax.Array) -> jax.Array:
    """Eq. 4 for `depth` `[B, H, W]`, with the neighbours' mean: their printed sum would multiply depth by eight."""
    neighbours = ops.bilinear_sample(depth[..., None], points, padding="edge")[..., 0]
    return (1 - alpha) * depth + alpha * neighbours.mean(-1)
