"""Convolutions with too few channels for tensor cores, rewritten to suit them.

Features are `[B, H, W, C]`, and kernels `[KH, KW, C, O]`. cuDNN would pad the channels and run a kernel that is mostly
idle, with transpositions on each side.
"""

import functools

import jax
import jax.numpy as jnp

from depthjax.models.convolution import Window, plain
from depthjax.ops.devices import ALIGNMENT, aligned

_COLUMNS = 4  # Of the output, in one block.


def _taps(x: jax.Array, size: tuple[int, ...], window: Window) -> list[jax.Array]:
    """What each tap of a kernel reads, in row-major order."""
    padded = jnp.pad(x, [(0, 0), *window.padding(size), (0, 0)])
    rows = [window.tap(padded, 1, row, size[0]) for row in range(size[0])]
    return [window.tap(row, 2, column, size[1]) for row in rows for column in range(size[1])]


def _blocked(x: jax.Array, rows: int, columns: int) -> jax.Array:
    """Moves each block of pixels of `[N, H, W, C]` into the channels."""
    x = aligned(aligned(x, 1, rows), 2, columns)
    count, height, width, channels = x.shape
    blocks = x.reshape(count, height // rows, rows, width // columns, columns * channels).swapaxes(2, 3)
    return aligned(blocks.reshape(*blocks.shape[:3], -1), -1)


def _by_blocks(x: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    """For a stride: an unstrided convolution from blocks of pixels to `_COLUMNS` outputs side by side."""
    stride, outputs = window.stride, kernel.shape[-1]
    height, width = (-(-side // stride) for side in x.shape[1:3])
    # The kernel of each output column is the same one, moved along by the stride.
    shifts = [(stride * column, stride * (_COLUMNS - 1 - column)) for column in range(_COLUMNS)]
    moved = jnp.concatenate([jnp.pad(jnp.moveaxis(kernel, -1, 0), [(0, 0), (0, 0), s, (0, 0)]) for s in shifts])
    kernel_blocks = jnp.moveaxis(_blocked(moved, stride, stride * _COLUMNS), 0, -1)
    rows, columns = height + kernel_blocks.shape[0] - 1, -(-width // _COLUMNS) + kernel_blocks.shape[1] - 1
    (top, _), (left, _) = window.padding(kernel.shape[:2])
    margins = (top, rows * stride - top - x.shape[1]), (left, columns * stride * _COLUMNS - left - x.shape[2])
    padded = jax.lax.pad(x, jnp.zeros((), x.dtype), [(*pair, 0) for pair in ((0, 0), *margins, (0, 0))])
    blocks = _blocked(padded, stride, stride * _COLUMNS)
    y = jax.lax.conv_general_dilated(blocks, kernel_blocks, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    # Without the barrier, XLA would hand cuDNN a bias that follows as a whole second image.
    return jax.lax.optimization_barrier(y).reshape(x.shape[0], height, -1, outputs)[:, :, :width]


def _by_patches(x: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    """For few inputs: all taps side by side, and one product."""
    patches = jnp.concatenate(_taps(x, kernel.shape[:2], window), -1)
    return aligned(patches, -1) @ aligned(kernel.reshape(-1, kernel.shape[-1]), 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _by_sum(x: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    """For one input: a sum that XLA fuses with its neighbours. Its gradient would read the result once for each tap."""
    taps = _taps(x.astype(jnp.float32), kernel.shape[:2], window)
    weights = kernel.astype(jnp.float32).reshape(len(taps), -1)
    return functools.reduce(jnp.add, map(jnp.multiply, taps, weights)).astype(x.dtype)


_by_sum.defjvp(lambda window, *pairs: jax.jvp(functools.partial(_by_patches, window=window), *pairs))


def _by_shares(x: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    """For one output: one product gives each pixel's share in each of its neighbours, and those are added up."""
    weights = aligned(kernel.reshape(-1, x.shape[-1]), 0)
    shares = jnp.einsum("byxc,tc->byxt", x, weights, preferred_element_type=jnp.float32)
    taps = _taps(shares, kernel.shape[:2], window)
    return functools.reduce(jnp.add, [tap[..., index, None] for index, tap in enumerate(taps)]).astype(x.dtype)


@functools.partial(jax.jit, static_argnums=2, inline=True)  # Layers of one shape are then traced once.
def convolve(x: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    """`lax.conv_general_dilated`, with the same derivatives."""
    height, width, channels, outputs = kernel.shape
    if height == width == window.stride == 1:
        return x @ kernel[0, 0]
    if channels == 1:
        return _by_sum(x, kernel, window)
    if outputs == 1:
        return _by_shares(x, kernel, window)
    if channels < ALIGNMENT and window.stride > 1 and window.dilation == 1:
        return _by_blocks(x, kernel, window)
    return plain(x, kernel, window)
