"""Softmax attention whose memory grows with the number of cells, and not with its square.

Queries, keys and values are `[..., N, C]`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

MOST_STORED = 8192  # Up to this many cells, keeping the weights is cheaper than computing them again at each use.
_BLOCK = 512  # Queries at a time beyond that.


def attention_weights(query: jax.Array, key: jax.Array) -> jax.Array:
    """softmax(Q K^T / sqrt(C)), `[..., queries, keys]`, computed in float32."""
    logits = jnp.einsum("...qc,...kc->...qk", query, key, preferred_element_type=jnp.float32)
    return jax.nn.softmax(logits * query.shape[-1] ** -0.5).astype(query.dtype)


class Attention(NamedTuple):
    """Queries and keys, ready to mix any number of sets of values."""

    query: jax.Array
    key: jax.Array
    weights: jax.Array | None  # None if they are too many to keep

    @classmethod
    def of(cls, query: jax.Array, key: jax.Array) -> "Attention":
        """Keeps the weights if they are few enough."""
        return cls(query, key, attention_weights(query, key) if key.shape[-2] <= MOST_STORED else None)

    def mix(self, values: jax.Array) -> jax.Array:
        """Each query's weighted mean of `values`."""
        if self.weights is not None:
            return self.weights @ values
        # Without the barrier, XLA would find that every use computes the same weights, and keep them after all.
        query, values = jax.lax.optimization_barrier((self.query, values))

        @jax.checkpoint  # Or the gradient would keep every block's weights.
        def one(row: jax.Array) -> jax.Array:
            return (attention_weights(row[..., None, :], self.key) @ values)[..., 0, :]

        return jnp.moveaxis(jax.lax.map(one, jnp.moveaxis(query, -2, 0), batch_size=_BLOCK), 0, -2)
