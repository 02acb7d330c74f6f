"""Small pieces that the models share. Features are `[B, H, W, C]`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from depthjax import ops
from depthjax.models import convolution, thin_convolution
from depthjax.ops.cameras import over_grid
from depthjax.ops.devices import final_program, gpu_forms

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)

# For output layers: they start almost silent, yet pass a gradient to the layers below from the first step.
small_init = nn.initializers.variance_scaling(1e-3, "fan_in", "uniform")
# Uniform initialisers compile several times faster than truncated normal ones, with the same variance.
default_init = nn.initializers.lecun_uniform()


def conv(
    features: int,
    size: int | tuple[int, int],
    dtype: Any,
    *,
    stride: int = 1,
    dilation: int = 1,
    use_bias: bool = True,
    kernel_init: nn.initializers.Initializer = default_init,
    name: str | None = None,
) -> nn.Conv:
    """A convolution padded equally on both sides, as PyTorch pads; Flax's "SAME" differs when strided."""
    kernel = (size, size) if isinstance(size, int) else size
    options: dict[str, Any] = {"use_bias": use_bias, "kernel_init": kernel_init, "name": name}
    window = convolution.Window(stride, dilation)
    if gpu_forms(dtype) or jax.default_backend() == "cpu":
        convolve = thin_convolution.convolve if gpu_forms(dtype) else convolution.convolve
        options["conv_general_dilated"] = lambda x, weights, *_, **__: convolve(x, weights, window)
    return nn.Conv(features, kernel, stride, window.padding(kernel), kernel_dilation=dilation, dtype=dtype, **options)


@jax.custom_jvp
def _weighted_sum(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`x @ kernel` for one output, which cuBLAS would read at a fraction of the memory's speed."""
    return (x.astype(jnp.float32) * kernel[:, 0]).sum(-1, keepdims=True).astype(x.dtype)


_weighted_sum.defjvp(functools.partial(jax.jvp, jnp.matmul))


def dense(features: int, dtype: Any, **options: Any) -> nn.Dense:
    """A linear layer on the last axis."""
    options.setdefault("kernel_init", default_init)
    if features == 1 and gpu_forms(dtype):
        options["dot_general"] = lambda x, kernel, *_, **__: _weighted_sum(x, kernel)
    return nn.Dense(features, dtype=dtype, **options)


def traced_once(module: nn.Module) -> Callable[..., Any]:
    """A bound module that changes no variable, as a function that is traced and differentiated once for all its calls.

    `nn.jit` would trace each call, and draw other first weights. A user's own `apply` may run eagerly or capture
    intermediates, so it keeps the module.
    """
    if module.is_initializing() or not final_program.value:
        return module
    unbound, variables = module.unbind()
    return functools.partial(jax.jit(unbound.apply), variables)


def network_input(image: jax.Array, stride: int, dtype: Any) -> jax.Array:
    """Normalises uint8 or [0, 1] images, and pads the bottom and right, which leaves the camera as it is."""
    if image.ndim != 4 or image.shape[-1] != 3:
        raise ValueError(f"images must have shape [B, H, W, 3], not {image.shape}")
    if jnp.issubdtype(image.dtype, jnp.integer) and image.dtype != jnp.uint8:
        raise ValueError(f"images must be uint8, or floats in [0, 1], not {image.dtype}")
    image = image / 255 if image.dtype == jnp.uint8 else image
    image = ((image - jnp.array(_IMAGENET_MEAN)) / jnp.array(_IMAGENET_STD)).astype(dtype)
    return jnp.pad(image, [(0, 0), (0, -image.shape[1] % stride), (0, -image.shape[2] % stride), (0, 0)], mode="edge")


def metres_per_canonical(camera: ops.Camera, canonical_focal: float) -> jax.Array:
    """One image fixes depth only up to the focal length: metres = canonical depth * fx / canonical focal."""
    if jnp.ndim(camera.fx) > 1:
        raise ValueError(f"the focal length must be one value or [B], not {jnp.shape(camera.fx)}")
    return over_grid(camera.fx) / canonical_focal


def fourier_features(x: jax.Array, octaves: int) -> jax.Array:
    """NeRF's encoding of `[..., D]` in [-1, 1]: the value, and sines and cosines of doubling frequency."""
    angles = (x[..., None] * (math.pi / 2 * 2.0 ** jnp.arange(octaves))).reshape(*x.shape[:-1], -1)
    return jnp.concatenate([x, jnp.sin(angles), jnp.cos(angles)], -1)


def position_features(height: int, width: int) -> jax.Array:
    """An encoding `[H, W, 22]` of each cell's place in the frame, for any size."""
    return fourier_features((ops.pixel_grid(height, width) + 0.5) / jnp.array([width, height]) * 2 - 1, 5)


class Head(nn.Module):
    """Two convolutions whose float32 output starts near zero."""

    hidden: int
    outputs: int
    dtype: Any
    last_size: int = 3

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(conv(self.hidden, 3, self.dtype)(x))
        return conv(self.outputs, self.last_size, self.dtype, kernel_init=small_init)(x).astype(jnp.float32)


class ConvexUpsampler(nn.Module):
    """Upsamples a map `[B, H, W]` with weights predicted from features on the same grid."""

    hidden: int
    factor: int
    dtype: Any

    @nn.compact
    def __call__(self, values: jax.Array, features: jax.Array) -> jax.Array:
        logits = Head(self.hidden, 9 * self.factor**2, self.dtype, last_size=1)(features)
        # Start near bilinear interpolation. Equal weights would start with blocks, and lose that many steps.
        fine = (np.arange(self.factor) + 0.5) / self.factor - 0.5
        hat = np.maximum(1 - np.abs(fine - np.arange(-1, 2)[:, None]), 0.02).astype(np.float32)
        prior = np.log(hat[:, None, :, None] * hat[None, :, None, :]).reshape(-1)
        return ops.convex_upsample(values, logits + prior, self.factor)
