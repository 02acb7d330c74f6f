"""Linear interpolation: anywhere by gathering, and along rows by a matrix product.

Positions stay float32 whatever the features' type. Outside the image, `padding="zeros"` fades to zero over one
pixel, and `padding="edge"` repeats the border.
"""

import functools
import math
from typing import Literal

import jax
import jax.numpy as jnp

from depthjax.errors import require_choice
from depthjax.ops.cameras import EXACT, at_least_float32
from depthjax.ops.devices import gpu_forms

Padding = Literal["zeros", "edge"]
Taps = list[tuple[jax.Array, jax.Array]]  # each an index and a weight


def _taps(position: jax.Array, size: int, padding: Padding) -> Taps:
    """The (index, weight) of the two pixels around each position on one axis. Indices are always in range."""
    require_choice("padding", padding, ("zeros", "edge"))
    position = position.astype(jnp.float32)
    low = jnp.floor(position)
    taps = []
    for index, weight in ((low, 1 - (position - low)), (low + 1, position - low)):
        clamped = jnp.clip(index, 0, size - 1)
        taps.append((clamped.astype(jnp.int32), weight if padding == "edge" else weight * (clamped == index)))
    return taps


def within(position: jax.Array, size: int) -> jax.Array:
    """Whether positions lie between the first and last pixel centre, allowing for float32 rounding."""
    return (position > -1e-3) & (position < size - 1 + 1e-3)


def precision_for(features: jax.Array) -> jax.lax.Precision | None:
    """Full precision for float32 features, so that a product interpolates as exactly as a gather."""
    return EXACT if features.dtype == jnp.float32 else None


def as_float(image: jax.Array) -> jax.Array:
    """Integers as float32, and floats as they are."""
    return jnp.asarray(image, None if jnp.issubdtype(image.dtype, jnp.floating) else jnp.float32)


def corners(xy: jax.Array, height: int, width: int, padding: Padding) -> Taps:
    """The (row-major index, weight) of the four pixels around each position."""
    return [
        (row * width + column, row_weight * column_weight)
        for row, row_weight in _taps(xy[..., 1], height, padding)
        for column, column_weight in _taps(xy[..., 0], width, padding)
    ]


def _term(pixels: jax.Array, index: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.take_along_axis(pixels, index, axis=-2, mode="promise_in_bounds") * weight


def _sum_at_once(pixels: jax.Array, taps: Taps) -> jax.Array:
    return functools.reduce(jnp.add, (_term(pixels, *tap) for tap in taps))


def _sum_in_turn(pixels: jax.Array, taps: Taps) -> jax.Array:
    """The same sum as a loop, whose gradient holds one tap's samples at a time."""
    add = jax.checkpoint(lambda total, tap: (total + _term(pixels, *tap), None))
    stacked = jax.tree.map(lambda *parts: jnp.stack(parts), *taps)
    return jax.lax.scan(add, jnp.zeros_like(_term(pixels, *taps[0])), stacked)[0]


@jax.jit
def _sum_for_derivatives(pixels: jax.Array, taps: Taps) -> jax.Array:
    """On CPU, the gradient of the sum at once stores every tap's samples and their cotangents: 2.7 times the memory."""
    return jax.lax.platform_dependent(pixels, taps, cpu=_sum_in_turn, default=_sum_at_once)


@jax.custom_jvp
def _weighted_sum(pixels: jax.Array, taps: Taps) -> jax.Array:
    return _sum_at_once(pixels, taps)


_weighted_sum.defjvp(functools.partial(jax.jvp, _sum_for_derivatives))


def blend(pixels: jax.Array, taps: Taps) -> jax.Array:
    """The weighted sum `[*batch, *points, C]` of `pixels` `[*batch, N, C]`, over `taps` of `[*batch, *points]`."""
    pixels = as_float(pixels)
    shape = taps[0][0].shape
    # With an axis of one left in, JAX 0.10's gradient takes five times as long on CPU.
    batch = [size for size in pixels.shape[:-2] if size != 1]
    flat = (*batch, math.prod(shape[pixels.ndim - 2 :]), 1)
    # Converted before the gather, so that the gradient's scatter adds up in float32.
    exact = at_least_float32(pixels).reshape(*batch, *pixels.shape[-2:])
    total = _weighted_sum(exact, jax.tree.map(lambda part: part.reshape(flat), taps))
    return total.astype(pixels.dtype).reshape(*shape, pixels.shape[-1])


def bilinear_sample(image: jax.Array, xy: jax.Array, *, padding: Padding = "zeros") -> jax.Array:
    """Samples `image` `[*batch, H, W, C]` at positions `xy` `[*batch, *points, 2]`, giving `[*batch, *points, C]`."""
    *batch, height, width, channels = image.shape
    if xy.shape[-1] != 2 or list(xy.shape[:-1][: len(batch)]) != batch:
        raise ValueError(f"positions for an image of shape {image.shape} must be {(*batch, ..., 2)}, not {xy.shape}")
    return blend(image.reshape(*batch, height * width, channels), corners(xy, height, width, padding))


def interpolation_matrix(x: jax.Array, size: int, *, padding: Padding = "zeros") -> jax.Array:
    """Hat weights `[..., size]` whose product with a row of `size` pixels samples it at `x` `[...]`."""
    low, high = (jax.nn.one_hot(index, size) * weight[..., None] for index, weight in _taps(x, size, padding))
    return low + high


def mix_rows(matrix: jax.Array, image: jax.Array) -> jax.Array:
    """Multiplies each row of `image` `[..., H, W, C]` by its own matrix `[..., H, N, W]`."""
    image = as_float(image)
    return jnp.matmul(matrix.astype(image.dtype), image, precision=precision_for(image))


def _rows_by_matrix(image: jax.Array, x: jax.Array, padding: Padding) -> jax.Array:
    return mix_rows(interpolation_matrix(x, image.shape[-2], padding=padding), image)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _rows_by_gather(image: jax.Array, x: jax.Array, padding: Padding) -> jax.Array:
    return _sum_at_once(image, _taps(x[..., None], image.shape[-2], padding)).astype(image.dtype)


_rows_by_gather.defjvp(lambda padding, *pairs: jax.jvp(functools.partial(_rows_by_matrix, padding=padding), *pairs))


def sample_rows(image: jax.Array, x: jax.Array, *, padding: Padding = "zeros") -> jax.Array:
    """Samples each row of `image` `[..., H, W, C]` at `x` `[..., H, N]`, giving `[..., H, N, C]`.

    There is no scatter in the gradient, which takes a matrix with H * N * W entries, so this is for feature maps.
    """
    gathers = gpu_forms(image.dtype) and image.shape[:-2] == x.shape[:-1]
    return (_rows_by_gather if gathers else _rows_by_matrix)(image, jnp.asarray(x), padding)


def shifted_columns(shifts: jax.Array, width: int) -> jax.Array:
    """`[..., W, S]`: column x + shifts[s]."""
    return jnp.arange(width, dtype=jnp.float32)[:, None] + shifts[..., None, :]


def shift_matrices(shifts: jax.Array, width: int) -> jax.Array:
    """`[..., W, S, W]`: the hat weights that read column x + shifts[s] of any row, clamped to its edge."""
    return interpolation_matrix(shifted_columns(shifts, width), width, padding="edge")


def _shifted_by_matrix(features: jax.Array, shifts: jax.Array) -> jax.Array:
    matrices = shift_matrices(shifts, features.shape[-2]).astype(features.dtype)
    return jnp.einsum("...xsu,...yuc->...yxsc", matrices, features, precision=precision_for(features))


@jax.custom_jvp
def _shifted_by_gather(features: jax.Array, shifts: jax.Array) -> jax.Array:
    """One kernel with what follows, where the product's result would have to be transposed."""
    *rows, width, channels = features.shape
    x = shifted_columns(shifts, width)[..., None, :, :]
    x = jnp.broadcast_to(x, (*rows, *x.shape[-2:])).reshape(*rows, -1)
    return _rows_by_gather(features, x, "edge").reshape(*rows, width, -1, channels)


_shifted_by_gather.defjvp(functools.partial(jax.jvp, _shifted_by_matrix))


def sample_shifted(features: jax.Array, shifts: jax.Array) -> jax.Array:
    """`features` `[..., H, W, C]` at column x + shift, for each of `shifts` `[..., S]`: `[..., H, W, S, C]`."""
    return (_shifted_by_gather if gpu_forms(features.dtype) else _shifted_by_matrix)(features, shifts)
