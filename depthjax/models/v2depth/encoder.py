"""The feature and context networks (section 3.1)."""

from typing import Any

import flax.linen as nn
import jax

from depthjax.models.backbones import backbone_features
from depthjax.models.layers import conv, resize

STRIDE = 8


class Encoder(nn.Module):
    """A backbone with a light top-down path. Returns `features` channels at 1/8."""

    features: int
    backbone: str
    width: int
    blocks: tuple[int, ...]
    remat: bool
    dtype: Any
    axis_name: str | None

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool, counted: jax.Array | None = None) -> jax.Array:
        finest = backbone_features(self, x, train=train, counted=counted)[0]
        grid = x.shape[1] // STRIDE, x.shape[2] // STRIDE
        return conv(self.features, 3, self.dtype)(nn.relu(resize(finest, grid)))
