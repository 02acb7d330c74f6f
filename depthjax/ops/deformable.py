"""Deformable convolution (Dai et al., 2017), with the modulation of Zhu et al. (2019)."""

import jax
import jax.numpy as jnp

from depthjax.ops.cameras import pixel_grid
from depthjax.ops.sampling import bilinear_sample

Pair = int | tuple[int, int]  # (rows, columns), or one number for both


def _pair(value: Pair) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else value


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
    grouped = jnp.moveaxis(x.reshape(*x.shape[:-1], groups, channels // groups), -2, -4)
    samples = bilinear_sample(grouped, jnp.moveaxis(xy, -3, -5))  # [..., G, H', W', taps, C / G]
    if mask is not None:
        samples *= jnp.moveaxis(mask.reshape(*grid, groups, taps, 1), -3, -5).astype(samples.dtype)
    columns = jnp.moveaxis(samples, -5, -2).reshape(*grid, taps, channels // per_group, per_group)
    weights = kernel.reshape(taps, per_group, channels // per_group, -1)
    return jnp.einsum("...tgc,tcgo->...go", columns, weights).reshape(*grid, outputs)
