"""Softmax attention whose memory grows with the number of cells, and not with its square.

Queries, keys and values are `[..., N, C]`.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from depthjax.ops.devices import ALIGNMENT, aligned, final_on_cuda

MOST_STORED = 2**25  # Up to this many queries times keys, the weights are kept instead of computed at each use.
_BLOCK = 512  # Queries at a time beyond that.


def _aligned(x: jax.Array) -> jax.Array:
    """Pads N to suit tensor cores. Left to XLA, the padding would be added to each whole matrix, and cut off again."""
    return aligned(x, -2)


def _logits(query: jax.Array, key: jax.Array, dtype: Any = None) -> jax.Array:
    products = jnp.einsum("...qc,...kc->...qk", query, key, preferred_element_type=dtype)
    return products * query.shape[-1] ** -0.5


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _weights(query: jax.Array, key: jax.Array, keys: int) -> jax.Array:
    """Computed in float32, with zeros for the padding after the first `keys`."""
    logits = _logits(query, key, jnp.float32)
    if logits.shape[-1] > keys:
        logits = jnp.where(jnp.arange(logits.shape[-1]) < keys, logits, -jnp.inf)
    return jax.nn.softmax(logits).astype(query.dtype)


@_weights.defjvp
def _weights_and_change(keys: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """In terms of the weights alone, so that a gradient keeps no float32 matrix beside them."""

    @jax.checkpoint
    def through_softmax(weights: jax.Array, change: jax.Array) -> jax.Array:
        exact, change = weights.astype(jnp.float32), change.astype(jnp.float32)
        # Rounded weights do not quite sum to one, and the excess would push every key the same way.
        mean = (exact * change).sum(-1, keepdims=True) / exact.sum(-1, keepdims=True)
        return (exact * (change - mean)).astype(weights.dtype)

    weights = _weights(*primals, keys)
    return weights, through_softmax(weights, jax.jvp(_logits, primals, tangents)[1])


def attention_weights(query: jax.Array, key: jax.Array) -> jax.Array:
    """softmax(Q K^T / sqrt(C)), `[..., queries, keys]`."""
    return _weights(query, key, key.shape[-2])


def _suits_cudnn(query: jax.Array) -> bool:
    """cuDNN needs an Ampere card or a later one, half precision, and channels for tensor cores."""
    fits = query.dtype == jnp.bfloat16 and query.shape[-1] % ALIGNMENT == 0 and query.shape[-1] <= 128
    return fits and final_on_cuda(8)


def _by_cudnn(query: jax.Array, key: jax.Array, values: jax.Array) -> jax.Array:
    """JAX refuses the gradient of an odd length. A padded key is masked; a padded query is computed, and dropped."""
    queries, keys = query.shape[-2], key.shape[-2]
    heads = [aligned(x.reshape(-1, x.shape[-2], 1, x.shape[-1]), 1, 2) for x in (query, key, values)]
    lengths = jnp.full(len(heads[0]), keys, jnp.int32) if keys % 2 else None
    mixed = jax.nn.dot_product_attention(*heads, key_value_seq_lengths=lengths, implementation="cudnn")
    return mixed[:, :queries].reshape(query.shape)


def _by_blocks(query: jax.Array, key: jax.Array, values: jax.Array) -> jax.Array:
    # Without the barrier, XLA would find that every use computes the same weights, and keep them after all.
    query, values = jax.lax.optimization_barrier((query, values))

    @jax.checkpoint  # Or the gradient would keep every block's weights.
    def one(row: jax.Array) -> jax.Array:
        return (attention_weights(row[..., None, :], key) @ values)[..., 0, :]

    return jnp.moveaxis(jax.lax.map(one, jnp.moveaxis(query, -2, 0), batch_size=_BLOCK), 0, -2)


class Attention(NamedTuple):
    """Queries and keys, ready to mix any number of sets of values."""

    query: jax.Array
    key: jax.Array
    weights: jax.Array | None  # aligned; None if they are too many to keep

    @classmethod
    def of(cls, query: jax.Array, key: jax.Array) -> "Attention":
        """Keeps the weights if they are few enough."""
        queries = math.prod(query.shape[:-1]) if _suits_cudnn(query) else query.shape[-2]
        few = queries * key.shape[-2] <= MOST_STORED
        return cls(query, key, _weights(_aligned(query), _aligned(key), key.shape[-2]) if few else None)

    def mix(self, values: jax.Array) -> jax.Array:
        """Each query's weighted mean of `values`."""
        if self.weights is not None:
            return (self.weights @ _aligned(values))[..., : self.query.shape[-2], :]
        if _suits_cudnn(self.query):
            return jax.lax.platform_dependent(self.query, self.key, values, cuda=_by_cudnn, default=_by_blocks)
        return _by_blocks(self.query, self.key, values)
