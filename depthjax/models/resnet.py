"""ResNet18 (He et al., 2016) with the parameter names of timm and torchvision, and an encoder on top of it."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from depthjax.models.layers import conv, dense, resize_like

MODULE_NAME = "resnet18"  # ImageNet weights go to every submodule of this name.
Norm = Callable[[str, jax.Array], jax.Array]


def batch_norm(train: bool, axis_name: str | None, dtype: Any, counted: jax.Array | None = None) -> Norm:
    """Returns `norm(name, x)`. Only the images marked in `counted` `[B]` enter the statistics."""
    layer = functools.partial(nn.BatchNorm, not train, momentum=0.9, epsilon=1e-5, dtype=dtype, axis_name=axis_name)
    mask = None if counted is None else counted[:, None, None, None]
    return lambda name, x: layer(name=name)(x, mask=mask)


class BasicBlock(nn.Module):
    """Two 3x3 convolutions and a shortcut."""

    features: int
    stride: int
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array, norm: Norm) -> jax.Array:
        layer = functools.partial(conv, self.features, dtype=self.dtype, use_bias=False)
        y = nn.relu(norm("bn1", layer(3, stride=self.stride, name="conv1")(x)))
        y = norm("bn2", layer(3, name="conv2")(y))
        if x.shape != y.shape or self.stride != 1:
            x = norm("downsample_1", layer(1, stride=self.stride, name="downsample_0")(x))
        return nn.relu(x + y)


class ResNet18(nn.Module):
    """Returns the features at 1/4, 1/8, 1/16 and 1/32. ImageNet weights need `width` 64."""

    width: int = 64
    blocks: tuple[int, ...] = (2, 2, 2, 2)  # per stage; fewer keep the leading ones
    dtype: Any = jnp.float32
    axis_name: str | None = None

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool = False, counted: jax.Array | None = None) -> list[jax.Array]:
        norm = batch_norm(train, self.axis_name, self.dtype, counted)
        x = nn.relu(norm("bn1", conv(self.width, 7, self.dtype, stride=2, use_bias=False, name="conv1")(x)))
        x = nn.max_pool(x, window_shape=(3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        pyramid = []
        for stage, count in enumerate(self.blocks):
            for block in range(count):
                stride = 2 if stage > 0 and block == 0 else 1
                x = BasicBlock(self.width * 2**stage, stride, self.dtype, name=f"layer{stage + 1}_{block}")(x, norm)
            pyramid.append(x)
        return pyramid


class Encoder(nn.Module):
    """ResNet18 with a light top-down path. Returns `features` channels at 1/8."""

    features: int
    width: int
    blocks: tuple[int, ...]
    dtype: Any
    axis_name: str | None

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool, counted: jax.Array | None = None) -> jax.Array:
        backbone = ResNet18(self.width, self.blocks, self.dtype, self.axis_name, name=MODULE_NAME)
        *finer, x = (dense(self.features, self.dtype)(level) for level in backbone(x, train=train, counted=counted)[1:])
        for level in reversed(finer):
            x = level + resize_like(x, level)
        return conv(self.features, 3, self.dtype)(nn.relu(x))
