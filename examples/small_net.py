"""A model of your own, outside the package. `small_net_config.py` trains it."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from depthjax.models import DepthOutput, View
from depthjax.ops import Camera


class SmallNet(nn.Module):
    """Three strided convolutions that also see each pixel's row."""

    features: int = 16
    axis_name: str | None = None  # Filled in for training, so that batch statistics span all devices.

    @nn.compact
    def __call__(
        self, image: jax.Array, camera: Camera, view: View | None = None, *, train: bool = False
    ) -> DepthOutput:
        rows = jnp.broadcast_to(jnp.linspace(-1, 1, image.shape[1])[:, None, None], (*image.shape[:3], 1))
        x = jnp.concatenate([image - 0.5, rows], -1)
        for _ in range(3):
            x = nn.Conv(self.features, (3, 3), strides=2, use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(not train, momentum=0.9, axis_name=self.axis_name)(x))
        log_depth = jax.image.resize(nn.Conv(1, (3, 3))(x)[..., 0], image.shape[:3], "bilinear")
        # Depth is proportional to the focal length. A tenth of it, in pixels, is a fair first guess in metres.
        return DepthOutput(jnp.exp(log_depth) * camera.fx[:, None, None] / 10)
