"""ResNet18 (He et al., 2016) with the parameter names of timm and torchvision, and an encoder on top of it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from depthjax.models.layers import conv, dense, resize

MODULE_NAME = "resnet18"  # ImageNet weights go to every submodule of this name.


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


def top_down(levels: Sequence[jax.Array], features: int, dtype: Any) -> list[jax.Array]:
    """Projects each level, finest first, to `features` channels, and adds all coarser ones to it."""
    fused = [dense(features, dtype)(level) for level in levels]
    for index in reversed(range(len(fused) - 1)):
        fused[index] += resize(fused[index + 1], fused[index].shape[1:3])
    return fused


class Encoder(nn.Module):
    """ResNet18 with a light top-down path. Returns `features` channels at 1/8."""

    features: int
    width: int
    blocks: tuple[int, ...]
    remat: bool
    dtype: Any
    axis_name: str | None

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool, counted: jax.Array | None = None) -> jax.Array:
        backbone = ResNet18(self.width, self.blocks, self.remat, self.dtype, self.axis_name, name=MODULE_NAME)
        fused = top_down(backbone(x, train=train, counted=counted)[1:], self.features, self.dtype)
        return conv(self.features, 3, self.dtype)(nn.relu(fused[0]))
