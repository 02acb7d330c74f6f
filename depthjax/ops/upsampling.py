"""Learned upsampling that cannot overshoot, as introduced by RAFT (Teed and Deng, 2020)."""

import jax
import jax.numpy as jnp


def convex_upsample(values: jax.Array, logits: jax.Array, factor: int) -> jax.Array:
    """Makes each fine pixel a convex combination of the 3x3 coarse cells around it.

    Args:
      values: `[..., H, W]`. The border repeats, so a constant stays constant.
      logits: `[..., H, W, 9 * factor**2]`, ordered neighbour (row-major), fine row, fine column.
      factor: the gain in resolution.

    Returns:
      `[..., H * factor, W * factor]`, float32.
    """
    *batch, height, width = values.shape
    if logits.shape != (*values.shape, 9 * factor**2):
        raise ValueError(f"logits must have shape {(*values.shape, 9 * factor**2)}, not {logits.shape}")
    padded = jnp.pad(values.astype(jnp.float32), [(0, 0)] * len(batch) + [(1, 1), (1, 1)], mode="edge")
    neighbours = jnp.stack([padded[..., y : y + height, x : x + width] for y in range(3) for x in range(3)], -1)
    weights = jax.nn.softmax(logits.astype(jnp.float32).reshape(*values.shape, 9, factor**2), axis=-2)
    fine = (weights * neighbours[..., None]).sum(-2).reshape(*values.shape, factor, factor)
    return jnp.swapaxes(fine, -2, -3).reshape(*batch, height * factor, width * factor)
