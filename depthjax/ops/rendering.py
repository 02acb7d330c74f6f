"""Volume rendering (V2Depth, Eq. 2 and 3). Each ray has S samples on the last axis, nearest first."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from depthjax.ops.cameras import EXACT
from depthjax.ops.devices import row_major
from depthjax.ops.sampling import as_float, mix_rows, precision_for, shift_matrices


def rendering_weights(density: jax.Array, spacing: ArrayLike, *, opaque_end: bool = False) -> jax.Array:
    """The probability `[..., S]` that a ray ends at each sample: T_i * alpha_i, alpha = 1 - exp(-density * spacing).

    With `opaque_end`, the last sample stops what is left of the ray, so the weights sum to one.
    """
    thickness = density.astype(jnp.float32) * spacing
    # Shifting before the sum, not subtracting after it, stays exact behind a very dense sample.
    before = jnp.cumsum(jnp.concatenate([jnp.zeros_like(thickness[..., :1]), thickness[..., :-1]], -1), axis=-1)
    alpha = -jnp.expm1(-thickness)
    return jnp.exp(-before) * (alpha.at[..., -1].set(1.0) if opaque_end else alpha)


def volume_render(
    density: jax.Array, spacing: ArrayLike, values: jax.Array, *, opaque_end: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Composites `values` `[..., S, C]` along each ray. Returns the result `[..., C]` and the weights `[..., S]`."""
    weights, values = rendering_weights(density, spacing, opaque_end=opaque_end), as_float(values)
    # Multiplying and then summing takes JAX 0.10 thirty times as long on CPU.
    composite = jnp.einsum("...s,...sc->...c", weights, values, precision=EXACT)
    return composite.astype(values.dtype), weights


def render_rows(features: jax.Array, weights: jax.Array, shifts: jax.Array) -> jax.Array:
    """Renders the other view of a rectified pair from the reference view's `features` `[..., H, W, C]`.

    Sample s of the ray through column x lies at column x + shifts[s] of the reference view, clamped to the edge.
    `weights` are `[..., H, W, S]` and `shifts` `[..., S]`. Summing the hat matrices first means that the
    samples' features are never stored.
    """
    weights, matrices = row_major(weights), shift_matrices(shifts, features.shape[-2])
    return mix_rows(jnp.einsum("...yxs,...xsu->...yxu", weights, matrices, precision=precision_for(features)), features)
