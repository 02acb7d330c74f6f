"""The feature and context networks (section 3.1)."""

import flax.linen as nn
import jax

from depthjax.models.backbones import OnBackbone
from depthjax.models.layers import conv
from depthjax.resizing import resize_features

STRIDE = 8


class Encoder(OnBackbone):
    """A backbone with a light top-down path. Returns `features` channels at 1/8."""

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool, counted: int | None = None) -> jax.Array:
        finest = self.levels(x, train=train, counted=counted)[0]
        grid = x.shape[1] // STRIDE, x.shape[2] // STRIDE
        return conv(self.features, 3, self.dtype)(nn.relu(resize_features(finest, grid)))
