"""Resizing, in time that grows with the pixels. Sizes are (height, width), and pixel centres lie on integers."""

import functools
import math
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

Size = tuple[int, int]
Array = TypeVar("Array", np.ndarray, jax.Array)
_BLOCK = 8  # Pixels per matrix product. A sum over taps would let XLA repeat one axis's work for each tap of the other.


def at_width(shape: tuple[int, ...], width: int) -> Size:
    """The size with this width and the aspect ratio of `shape`."""
    return max(round(width * shape[0] / shape[1]), 1), width


def _centres(source: int, target: int) -> np.ndarray:
    """Where each target pixel's centre lies in the source."""
    return (np.arange(target) + 0.5) * source / target - 0.5


def _filter(source: int, target: int, block: int) -> tuple[np.ndarray, np.ndarray]:
    """Pillow's bilinear filter, for `block` target pixels at a time. The last block is filled up with repeats.

    Returns the source pixels `[blocks, taps]` under each block, and their weights `[blocks, block, taps]`.
    """
    step = source / target
    reach = max(step, 1)
    centres = np.pad(_centres(source, target), (0, -target % block), mode="edge").reshape(-1, block, 1)
    pixels = np.floor(centres[:, :1] - reach).astype(int) + 1 + np.arange(math.ceil(2 * reach + (block - 1) * step))
    weights = np.maximum(reach - np.abs(pixels - centres), 0) * (pixels >= 0) * (pixels < source)
    return pixels[:, 0].clip(0, source - 1), (weights / weights.sum(-1, keepdims=True)).astype(np.float32)


def resize_image(image: np.ndarray, size: Size) -> np.ndarray:
    """Resizes uint8 RGB bilinearly, with antialiasing."""
    if image.shape[:2] == size:
        return image
    return np.asarray(Image.fromarray(image).resize(size[::-1], Image.Resampling.BILINEAR))


def resize_unrounded(image: np.ndarray, size: Size) -> np.ndarray:
    """`resize_image` with a float32 result. Pillow takes several times as long over floats."""

    def along_rows(x: np.ndarray, target: int) -> np.ndarray:
        if len(x) == target:
            return x
        pixels, weights = _filter(len(x), target, 1)
        return np.einsum("ot,ot...->o...", weights[:, 0], np.ascontiguousarray(x)[pixels])

    resized = along_rows(along_rows(image, size[0]).transpose(1, 2, 0), size[1]).transpose(2, 0, 1)
    return resized.astype(np.float32, copy=False)


def resize_on_device(images: jax.Array, size: Size) -> jax.Array:
    """`resize_unrounded` for `[B, H, W, 3]`. `jax.image.resize` would multiply by whole matrices, mostly of zeros."""
    for target in size:
        if images.shape[1] != target:
            pixels, weights = _filter(images.shape[1], target, _BLOCK)
            windows = images.take(pixels, 1, mode="clip").astype(np.float32)
            blocks = jnp.einsum("not,bntxc->bnoxc", weights, windows, precision="highest")
            images = blocks.reshape(blocks.shape[0], -1, *blocks.shape[3:])[:, :target]
        images = images.swapaxes(1, 2)
    return images.astype(np.float32)


def _by_matrices(x: jax.Array, size: tuple[int, ...]) -> jax.Array:
    return jax.image.resize(x, (x.shape[0], *size, x.shape[-1]), "bilinear")


def _by_taps(x: jax.Array, size: tuple[int, ...]) -> jax.Array:
    dtype = x.dtype
    for axis, target in zip((1, 2), size, strict=True):
        if x.shape[axis] != target:
            pixels, weights = _filter(x.shape[axis], target, 1)
            taps = zip(pixels.T, weights.T.reshape(-1, target, *[1] * (3 - axis)), strict=True)
            x = functools.reduce(jnp.add, [x.take(index, axis, mode="clip") * weight for index, weight in taps])
    return x.astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def resize_features(x: jax.Array, size: tuple[int, ...]) -> jax.Array:
    """`jax.image.resize`'s bilinear filter for floats `[B, H, W, C]`, as a sum that XLA fuses into what follows.

    Derivatives and TPUs keep that function's matrix products, in place of scatters and gathers.
    """
    # `lax.platform_dependent` has no ONNX form.
    return (_by_matrices if jax.default_backend() == "tpu" else _by_taps)(x, size)


resize_features.defjvp(lambda size, *pairs: jax.jvp(functools.partial(_by_matrices, size=size), *pairs))


def resize_bilinear(values: Array, size: Size, *, align_corners: bool = False) -> Array:
    """Interpolates `[..., H, W]` between the four nearest values, with no antialiasing, as OpenCV and PyTorch do."""
    for axis in (-1, -2):
        source, target = values.shape[axis], size[axis]
        if source == target:
            continue
        position = np.linspace(0, source - 1, target) if align_corners else _centres(source, target).clip(0, source - 1)
        low = position.astype(int)
        share = (position - low).astype(values.dtype).reshape(-1, *[1] * (-1 - axis))
        first, values = (values.take(index, axis, mode="clip") for index in (low, low + 1))
        # In place for NumPy, where allocating a photo's worth of memory takes longer than the arithmetic.
        values -= first
        values *= share
        values += first
    return values


def resize_truth(depth: np.ndarray, size: Size) -> np.ndarray:
    """Gives each pixel the measurement nearest to its centre, or 0 if it covers none.

    Interpolating would invent depths between surfaces and blend in the zeros, and plain nearest-neighbour
    would drop most points of a sparse scan.
    """
    if depth.shape == size:
        return depth
    centres = [_centres(source, target) for source, target in zip(depth.shape, size, strict=True)]
    resized = depth[np.ix_(*(np.floor(centre + 0.5).astype(int) for centre in centres))]
    to_row, to_column = (
        ((np.arange(source) + 0.5) * target / source).astype(int)
        for source, target in zip(depth.shape, size, strict=True)
    )
    rows, columns = np.nonzero((depth > 0) & (resized == 0)[to_row][:, to_column])
    distance = (rows - centres[0][to_row[rows]]) ** 2 + (columns - centres[1][to_column[columns]]) ** 2
    order = np.argsort(distance, kind="stable")
    rows, columns = rows[order], columns[order]
    holes, nearest = np.unique(to_row[rows] * size[1] + to_column[columns], return_index=True)
    resized.flat[holes] = depth[rows[nearest], columns[nearest]]
    return resized
