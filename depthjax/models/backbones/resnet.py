"""ResNet18 (He et al., 2016) with the parameter names of timm and torchvision."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from depthjax.models.layers import conv
from depthjax.ops.cameras import at_least_float32
from depthjax.ops.devices import gpu_forms

NORMS = {"conv1": "bn1", "conv2": "bn2", "downsample_0": "downsample_1", "stem": "stem_norm"}  # by convolution
NORM_EPSILON = 1e-5
_MOMENTUM = 0.9


def _normalised(x: jax.Array, scale: jax.Array, bias: jax.Array, mean: jax.Array, variance: jax.Array) -> jax.Array:
    gain = scale * jax.lax.rsqrt(variance + NORM_EPSILON)
    return x * gain + (bias - mean * gain)


@functools.partial(jax.jit, static_argnums=(3, 4))  # Layers of one shape are then traced and differentiated once.
def _by_batch(
    x: jax.Array, scale: jax.Array, bias: jax.Array, counted: int | None, axis_name: str | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`x` normalised by its own mean and variance, and those two."""
    moments = jnp.stack([x[:counted].mean((0, 1, 2)), jnp.square(x[:counted]).mean((0, 1, 2))])
    mean, square = moments if axis_name is None else jax.lax.pmean(moments, axis_name)
    variance = jnp.maximum(square - mean**2, 0)
    return _normalised(x, scale, bias, mean, variance), mean, variance


class BatchNorm(nn.Module):
    """`nn.BatchNorm` with momentum 0.9, as one product and one sum, whose gradient reads the features less often."""

    dtype: Any
    axis_name: str | None

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool, counted: int | None = None) -> jax.Array:
        """Only the first `counted` images enter the statistics; by default all."""
        x, spec = at_least_float32(x), (x.shape[-1:], jnp.float32)
        scale, bias = self.param("scale", nn.initializers.ones, *spec), self.param("bias", nn.initializers.zeros, *spec)
        running = [self.variable("batch_stats", *start, *spec) for start in (("mean", jnp.zeros), ("var", jnp.ones))]
        if not train:
            return _normalised(x, scale, bias, *(average.value for average in running)).astype(self.dtype)
        x, *statistics = _by_batch(x, scale, bias, counted, None if self.is_initializing() else self.axis_name)
        if not self.is_initializing():
            for average, value in zip(running, statistics, strict=True):
                average.value = _MOMENTUM * average.value + (1 - _MOMENTUM) * value
        return x.astype(self.dtype)


def normalised_conv(owner: Any, train: bool, counted: int | None = None) -> Callable[..., jax.Array]:
    """Returns `layer(name, x, features, size, **options)`: a convolution and its batch norm, in the module `owner`.

    If a convolution's parameters include a bias, its norm has been folded into them for prediction.
    """

    def layer(name: str, x: jax.Array, features: int, size: int, **options: Any) -> jax.Array:
        folded = "bias" in owner.get_variable("params", name, {})
        x = conv(features, size, owner.dtype, use_bias=folded, name=name, **options)(x)
        if folded:
            return x
        return BatchNorm(owner.dtype, owner.axis_name, name=NORMS[name])(x, train=train, counted=counted)

    return layer


class BasicBlock(nn.Module):
    """Two 3x3 convolutions and a shortcut."""

    features: int
    stride: int
    dilation: int
    train: bool
    dtype: Any
    axis_name: str | None
    counted: int | None = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        layer = normalised_conv(self, self.train, self.counted)
        y = nn.relu(layer("conv1", x, self.features, 3, stride=self.stride, dilation=self.dilation))
        y = layer("conv2", y, self.features, 3, dilation=self.dilation)
        if x.shape[-1] != self.features or self.stride != 1:
            x = layer("downsample_0", x, self.features, 1, stride=self.stride)
        return nn.relu(x + y)


def _pool_by_pairs(x: jax.Array) -> jax.Array:
    """`nn.max_pool` has no ONNX form under vmap, and on CPU its gradient takes several times as long."""
    for axis in (1, 2):
        part = functools.partial(jax.lax.slice_in_dim, axis=axis)
        if x.shape[axis] % 2:
            x = jnp.concatenate([x, part(x, -1, None)], axis)
        # Pairs, as the gradient of a strided slice would spread its values out among zeros.
        pairs = x.reshape(*x.shape[:axis], x.shape[axis] // 2, 2, *x.shape[axis + 1 :])
        centre, after = (jax.lax.index_in_dim(pairs, index, axis + 1, keepdims=False) for index in range(2))
        before = jnp.concatenate([part(after, 0, 1), part(after, 0, -1)], axis)
        # The gradient of `maximum` would look for ties, to share between them.
        x = functools.reduce(lambda a, b: jnp.where(a > b, a, b), (before, after, centre))
    return x


@jax.custom_jvp
def _pool_by_window(x: jax.Array) -> jax.Array:
    return nn.max_pool(x, (3, 3), (2, 2), [(1, 1)] * 2)


_pool_by_window.defjvp(functools.partial(jax.jvp, _pool_by_pairs))


def rectified_pool(x: jax.Array) -> jax.Array:
    """ReLU, and the maximum over 3x3 with stride 2."""
    return nn.relu((_pool_by_window if gpu_forms(x.dtype) else _pool_by_pairs)(x))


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

    @staticmethod
    def pyramid(levels: list[jax.Array], features: int, dtype: Any) -> list[jax.Array]:
        """The levels from 1/8 on."""
        return levels[1:]

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool = False, counted: int | None = None) -> list[jax.Array]:
        x = rectified_pool(normalised_conv(self, train, counted)("conv1", x, self.width, 7, stride=2))
        pyramid = []
        for stage, count in enumerate(self.blocks):
            for block in range(count):
                stride = 2 if stage > 0 and block == 0 else 1
                options = self.width * 2**stage, stride, 1, train, self.dtype, self.axis_name, counted
                x = block_class(self.remat)(*options, name=f"layer{stage + 1}_{block}")(x)
            pyramid.append(x)
        return pyramid
