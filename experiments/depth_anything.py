"""The reference that a user would fine-tune: Depth Anything Small's architecture (Yang et al., 2024).

It is DINOv2's last four layers under a DPT decoder (Ranftl et al., 2021). Its last layer is read as log depth under the
focal-length rule, so it is trained and scored exactly as the other rows are.
"""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from depthjax import ops
from depthjax.models import DepthOutput, DINOv2, View
from depthjax.models.layers import conv, dense, metres_per_canonical, network_input, small_init

_NECK, _FUSED = (48, 96, 192, 384), 64


def _resize(x: jax.Array, size: tuple[int, ...]) -> jax.Array:
    """Bilinear, with the corner pixels aligned, as DPT has it."""
    scale = jnp.array([(new - 1) / max(old - 1, 1) or 1 for new, old in zip(size, x.shape[1:3], strict=True)])
    return jax.image.scale_and_translate(
        x, (len(x), *size, x.shape[-1]), (1, 2), scale, (1 - scale) / 2, "bilinear", antialias=False
    )


class DepthAnything(nn.Module):
    """Metric depth from one image."""

    canonical_focal: float = 558.0
    depth_range: tuple[float, float] = (2.0, 100.0)
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(
        self, image: jax.Array, camera: ops.Camera, view: View | None = None, *, train: bool = False
    ) -> DepthOutput:
        def layer(x: jax.Array, features: int = _FUSED, **options: Any) -> jax.Array:
            return conv(features, 3, self.dtype, **options)(x)

        def residual(x: jax.Array) -> jax.Array:
            return x + layer(nn.relu(layer(nn.relu(x))))

        layers = DINOv2(blocks=(9, 1, 1, 1), dtype=self.dtype, name="dinov2")(network_input(image, 1, self.dtype))
        levels = [dense(width, self.dtype)(level) for width, level in zip(_NECK, layers, strict=True)]
        for index, factor in enumerate((4, 2)):
            levels[index] = nn.ConvTranspose(_NECK[index], (factor,) * 2, (factor,) * 2, dtype=self.dtype)(
                levels[index]
            )
        levels[3] = layer(levels[3], _NECK[3], stride=2)
        levels = [layer(level, use_bias=False) for level in reversed(levels)]
        sizes = [level.shape[1:3] for level in levels[1:]] + [tuple(2 * side for side in levels[-1].shape[1:3])]
        x = levels[0]
        for index, size in enumerate(sizes):
            x = dense(_FUSED, self.dtype)(_resize(residual(x + residual(levels[index]) if index else x), size))
        x = nn.relu(layer(_resize(layer(x, _FUSED // 2), image.shape[1:3]), 32))
        log_depth = dense(1, self.dtype, kernel_init=small_init)(x)[..., 0].astype(jnp.float32)
        middle = math.sqrt(math.prod(self.depth_range))
        return DepthOutput(jnp.exp(log_depth) * middle * metres_per_canonical(camera, self.canonical_focal))
