"""Learned upsampling that cannot overshoot, as introduced by RAFT (Teed and Deng, 2020)."""

import functools

import jax
import jax.numpy as jnp

from depthjax.ops.devices import final_on_cuda


@jax.custom_jvp
def _combination(neighbours: list[jax.Array], logits: jax.Array) -> jax.Array:
    """The mean of nine arrays `[..., 1]` under the softmax of `logits` `[..., 9, N]`."""
    if final_on_cuda():
        return _written_out(neighbours, logits)
    return (jax.nn.softmax(logits, axis=-2) * jnp.stack(neighbours, -2)).sum(-2)


def _written_out(neighbours: list[jax.Array], logits: jax.Array) -> jax.Array:
    """The same without reduced sums, whose gradient takes JAX 0.10 several times as long on CPU.

    On a GPU it is one kernel. On a CPU it serves only derivatives, as its rounding depends on what it is fused with.
    """
    parts = jnp.unstack(logits, axis=-2)
    largest = jax.lax.stop_gradient(functools.reduce(jnp.maximum, parts))
    weights = [jnp.exp(part - largest) for part in parts]
    return functools.reduce(jnp.add, map(jnp.multiply, weights, neighbours)) / functools.reduce(jnp.add, weights)


_combination.defjvp(functools.partial(jax.jvp, _written_out))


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
    neighbours = [padded[..., y : y + height, x : x + width, None] for y in range(3) for x in range(3)]
    fine = _combination(neighbours, logits.astype(jnp.float32).reshape(*values.shape, 9, factor**2))
    return fine.reshape(*values.shape, factor, factor).swapaxes(-2, -3).reshape(*batch, height * factor, width * factor)
