"""A convolution whose kernel's gradient suits a CPU. Features are `[B, H, W, C]`, and kernels `[KH, KW, C, O]`.

XLA takes that gradient as another convolution, over the whole batch with its channels moved to the front, and on a CPU
the transposition can outlast the arithmetic. A matrix product for each image needs none.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

FEWEST_PIXELS = 1024  # Of an image's output. Each layer's products are a loop to compile; 400 was no faster.


class Window(NamedTuple):
    """The same stride and dilation on both axes, and zeros for half of the kernel on each side."""

    stride: int
    dilation: int

    def padding(self, size: tuple[int, ...]) -> list[tuple[int, int]]:
        """For the rows and the columns, under a kernel of this `size`."""
        return [(taps // 2 * self.dilation,) * 2 for taps in size]

    def tap(self, padded: jax.Array, axis: int, index: int, taps: int) -> jax.Array:
        """What tap `index` of `taps` reads along an axis."""
        end = padded.shape[axis] - (taps - 1 - index) * self.dilation
        return jax.lax.slice_in_dim(padded, index * self.dilation, end, self.stride, axis)


def plain(x: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    """XLA's own convolution."""
    geometry = (window.stride,) * 2, window.padding(kernel.shape[:2]), None, (window.dilation,) * 2
    return jax.lax.conv_general_dilated(x, kernel, *geometry, ("NHWC", "HWIO", "NHWC"))


@functools.partial(jax.checkpoint, static_argnums=2, prevent_cse=False)  # Or the gradient would keep the copies.
def _by_product(image: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    """The convolution of one image `[H, W, C]`."""
    height, width, channels, outputs = kernel.shape
    padded = jnp.pad(image, [*window.padding((height, width)), (0, 0)])
    rows = jnp.stack([window.tap(padded, 0, row, height) for row in range(height)], 2)
    if window.stride > 1:
        patches = jnp.stack([window.tap(rows, 1, column, width) for column in range(width)], 2)
        product = patches.reshape(-1, width * height * channels) @ kernel.swapaxes(0, 1).reshape(-1, outputs)
        return product.reshape(*patches.shape[:2], outputs)
    # Shifting the columns after the product copies each pixel KH + KW times, and not KH * KW.
    product = rows.reshape(-1, height * channels) @ kernel.swapaxes(1, 2).reshape(height * channels, -1)
    shares = jnp.unstack(product.reshape(*rows.shape[:2], width, outputs), axis=2)
    return functools.reduce(jnp.add, [window.tap(share, 1, column, width) for column, share in enumerate(shares)])


_large = jax.custom_jvp(plain, nondiff_argnums=(2,))


@_large.defjvp
@functools.partial(jax.jit, static_argnums=0, inline=True)  # Layers of one shape are then traced once.
def _value_and_change(window: Window, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, kernel), (x_change, kernel_change) = primals, tangents
    through_kernel = jax.lax.map(lambda image: _by_product(image, kernel_change, window), x)
    return _large(x, kernel, window), plain(x_change, kernel, window) + through_kernel


def convolve(x: jax.Array, kernel: jax.Array, window: Window) -> jax.Array:
    """`lax.conv_general_dilated`, with the same derivatives."""
    large = x.shape[-3] * x.shape[-2] >= FEWEST_PIXELS * window.stride**2
    return (_large if large else plain)(x, kernel, window)
