"""Deformable convolution (Dai et al., 2017), with the modulation of Zhu et al. (2019)."""

import jax
import jax.numpy as jnp
import numpy as np

from depthjax.ops.cameras import pixel_grid
from depthjax.ops.sampling import blend, corners

Pair = int | tuple[int, int]  # (rows, columns), or one number for both


def _pair(value: Pair) -> tuple[int, int]:
    return (value, value) if isinstance(value, int | np.integer) else value


def tap_positions(
    offsets: jax.Array, kernel_size: tuple[int, int], *, stride: Pair = 1, padding: Pair = 0, dilation: Pair = 1
) -> jax.Array:
    """The (x, y) that each tap reads, `[..., H, W, groups, taps, 2]`, for `offsets` as `deform_conv2d` takes them."""
    stride_xy, padding_xy, dilation_xy = (jnp.array(_pair(value)[::-1]) for value in (stride, padding, dilation))
    corners = pixel_grid(*offsets.shape[-3:-1]) * stride_xy - padding_xy
    taps = pixel_grid(*kernel_size).reshape(-1, 2) * dilation_xy
    moved = offsets.astype(jnp.float32).reshape(*offsets.shape[:-1], offsets.shape[-1] // taps.size, *taps.shape)
    return corners[:, :, None, None] + taps + moved[..., ::-1]


def deform_conv2d(
    x: jax.Array,
    offsets: jax.Array,
    kernel: jax.Array,
    mask: jax.Array | None = None,
    *,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
) -> jax.Array:
    """torchvision's `deform_conv2d` with channels last, and without a bias. Samples outside the image are zero.

    Args:
      x: `[..., H, W, C]`.
      offsets: `[..., H', W', G * KH * KW * 2]` in pixels, ordered offset group, tap (row-major), (dy, dx). Each of
        the G groups moves its own C / G channels.
      kernel: `[KH, KW, C / groups, O]`. Fewer input channels than `x` has make a grouped convolution.
      mask: `[..., H', W', G * KH * KW]`, which multiplies each sample.
      stride: as for a plain convolution.
      padding: zeros on each side.
      dilation: the spacing of the taps.

    Returns:
      `[..., H', W', O]`, where H' and W' are those of the plain convolution.
    """
    *batch, height, width, channels = x.shape
    *size, per_group, outputs = kernel.shape
    taps = size[0] * size[1]
    geometry = zip((height, width), size, _pair(stride), _pair(padding), _pair(dilation), strict=True)
    grid = (*batch, *((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in geometry))
    groups, remainder = divmod(offsets.shape[-1], 2 * taps)
    if offsets.shape[:-1] != grid or remainder or not groups or channels % groups:
        raise ValueError(f"offsets must be {grid} by G * {2 * taps}, with G dividing {channels}, not {offsets.shape}")
    if mask is not None and mask.shape != (*grid, groups * taps):
        raise ValueError(f"mask must have shape {(*grid, groups * taps)}, not {mask.shape}")
    if channels % per_group or outputs % (channels // per_group):
        raise ValueError(f"a kernel of shape {kernel.shape} (HWIO) does not fit {channels} channels")

    xy = tap_positions(offsets, (size[0], size[1]), stride=stride, padding=padding, dilation=dilation)
    # With the group as part of the pixel's index and the taps before the groups, the samples come out in the order
    # that the product needs. Only the positions and the mask, which are far smaller, are transposed.
    gain = 1 if mask is None else mask.reshape(*grid, groups, taps).swapaxes(-1, -2)
    around = corners(xy.swapaxes(-2, -3), height, width, "zeros")
    around = [(index * groups + jnp.arange(groups), weight * gain) for index, weight in around]
    samples = blend(x.reshape(*batch, height * width * groups, channels // groups), around)
    # One plain matrix product per weight group. As an einsum over taps and channels it is six times slower on CPU.
    parts = channels // per_group
    columns = jnp.moveaxis(samples.reshape(*grid, taps, parts, per_group), -2, 0).reshape(parts, -1, taps * per_group)
    weights = jnp.moveaxis(kernel.reshape(taps * per_group, parts, -1), 1, 0)
    return jnp.moveaxis(columns @ weights, 0, 1).reshape(*grid, outputs)
