"""Augmentation on the device. Both views share each draw, and the camera changes so that truth never has to.

The deterministic functions take one row of a batch, with float images in [0, 1].
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from depthjax.data.batches import Batch

_LUMA = (0.299, 0.587, 0.114)


def _on_images(function: Callable[[jax.Array], jax.Array], row: Batch) -> Batch:
    view = row.view and row.view._replace(image=function(row.view.image))
    return row._replace(image=function(row.image), view=view)


def mirror(row: Batch) -> Batch:
    """Reverses the columns. A right view becomes a left one."""
    row = _on_images(lambda image: image[:, ::-1], row)
    view = row.view and row.view._replace(pose=row.view.pose.mirrored())
    return row._replace(depth=row.depth[:, ::-1], camera=row.camera.mirrored(row.depth.shape[1]), view=view)


def zoom(row: Batch, factor: jax.Array, place: jax.Array) -> Batch:
    """Enlarges by `factor` >= 1 and crops to the old size, at `place` (y, x) in [0, 1] of the room to spare."""
    size = row.depth.shape
    corner = place * (factor - 1) * jnp.array(size)

    def resample(image: jax.Array) -> jax.Array:
        return jax.image.scale_and_translate(image, image.shape, (0, 1), jnp.full(2, factor), -corner, "linear", False)

    # Truth takes its nearest pixel, since interpolation would blend surfaces and holes.
    rows, columns = (
        ((jnp.arange(n) + 0.5 + corner[i]) / factor).astype(int).clip(0, n - 1) for i, n in enumerate(size)
    )
    camera = row.camera.resized(factor, factor).cropped(corner[1], corner[0])
    return _on_images(resample, row)._replace(depth=row.depth[rows][:, columns], camera=camera)


def recolour(row: Batch, change: jax.Array) -> Batch:
    """`change` holds relative changes of brightness, contrast, saturation and the three channels' gains."""
    brightness, contrast, saturation = 1 + change[:3]

    def adjust(image: jax.Array) -> jax.Array:
        grey = (image * jnp.array(_LUMA)).sum(-1, keepdims=True)
        # Contrast turns about a fixed grey, so one colour maps to one colour in both views.
        image = 0.45 + contrast * (grey + saturation * (image - grey) - 0.45)
        return jnp.clip(image * brightness * (1 + change[3:]), 0, 1)

    return _on_images(adjust, row)


def augment(
    keys: jax.Array, batch: Batch, *, flip: bool, colour: float, max_zoom: float, level_zoom: bool = False
) -> Batch:
    """Turns a uint8 batch into floats in [0, 1] and augments each row with its own key."""

    def one(key: jax.Array, row: Batch) -> Batch:
        draw = jax.random.uniform(key, (10,))
        if flip:
            row = jax.tree.map(lambda flipped, kept: jnp.where(draw[0] < 0.5, flipped, kept), mirror(row), row)
        row = _on_images(lambda image: image.astype(jnp.float32) / 255, row)
        if max_zoom > 1:
            # Zooming about the principal point's row keeps level ground at each row's usual canonical depth.
            horizon = jnp.clip((row.camera.cy + 0.5) / row.depth.shape[0], 0, 1)
            row = zoom(row, max_zoom ** draw[1], draw[2:4].at[0].set(horizon) if level_zoom else draw[2:4])
        if colour > 0:
            row = recolour(row, (2 * draw[4:] - 1) * colour * jnp.array([1, 1, 1, 0.25, 0.25, 0.25]))
        return row

    return jax.vmap(one)(keys, batch)
