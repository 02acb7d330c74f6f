"""ResNet18 (He et al., 2016) with the parameter names of timm and torchvision."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from depthjax.models.layers import conv


def batch_norm(
    train: bool, axis_name: str | None, dtype: Any, counted: jax.Array | None = None
) -> Callable[[str, jax.Array], jax.Array]:
    """Returns `norm(name, x)`. Only the images marked in `counted` `[B]` enter the statistics."""
    layer = functools.partial(nn.BatchNorm, not train, momentum=0.9, epsilon=1e-5, dtype=dtype, axis_name=axis_name)
    mask = None if counted is None else counted[:, None, None, None]
    return lambda name, x: layer(name=name)(x, mask=mask)


class BasicBlock(nn.Module):
    """Two 3x3 convolutions and a shortcut."""

    features: int
    stride: int
    dilation: int
    train: bool
    dtype: Any
    axis_name: str | None

    @nn.compact
    def __call__(self, x: jax.Array, counted: jax.Array | None = None) -> jax.Array:
        norm = batch_norm(self.train, self.axis_name, self.dtype, counted)
        layer = functools.partial(conv, self.features, dtype=self.dtype, dilation=self.dilation, use_bias=False)
        y = nn.relu(norm("bn1", layer(3, stride=self.stride, name="conv1")(x)))
        y = norm("bn2", layer(3, name="conv2")(y))
        if x.shape[-1] != self.features or self.stride != 1:
            x = norm("downsample_1", layer(1, stride=self.stride, name="downsample_0")(x))
        return nn.relu(x + y)


def _max_pool(x: jax.Array) -> jax.Array:
    """3x3 with stride 2. `nn.max_pool` under vmap has no ONNX form; slices do."""
    x = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], mode="edge")
    for axis in (1, 2):
        taps = (jax.lax.slice_in_dim(x, start, x.shape[axis] - 2 + start, 2, axis) for start in range(3))
        x = functools.reduce(jnp.maximum, taps)
    return x


def block_class(remat: bool) -> Any:
    """With `remat`, a block recomputes its activations in the backward pass instead of keeping them."""
    return nn.remat(BasicBlock) if remat else BasicBlock


class ResNet18(nn.Module):
    """Returns the features at 1/4, 1/8, 1/16 and 1/32. ImageNet weights need `width` 64."""

    width: int = 64
    blocks: tuple[int, ...] = (2, 2, 2, 2)  # per stage; fewer keep the leading ones
    remat: bool = False
    dtype: Any = jnp.float32
    axis_name: str | None = None

    @staticmethod
    def published_name(modules: Sequence[str]) -> str:
        """What timm and torchvision call the module at this path."""
        return ".".join(re.sub(r"_(\d)$", r".\1", name) for name in modules)

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool = False, counted: jax.Array | None = None) -> list[jax.Array]:
        norm = batch_norm(train, self.axis_name, self.dtype, counted)
        x = nn.relu(norm("bn1", conv(self.width, 7, self.dtype, stride=2, use_bias=False, name="conv1")(x)))
        x = _max_pool(x)
        pyramid = []
        for stage, count in enumerate(self.blocks):
            for block in range(count):
                stride = 2 if stage > 0 and block == 0 else 1
                options = self.width * 2**stage, stride, 1, train, self.dtype, self.axis_name
                x = block_class(self.remat)(*options, name=f"layer{stage + 1}_{block}")(x, counted)
            pyramid.append(x)
        return pyramid
