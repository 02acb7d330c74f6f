"""A head that predicts its model's own error. It only reads the model, so it sends no gradient into it."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from depthjax.models.layers import Head
from depthjax.resizing import resize_features

HEAD = "error_head"  # The head's name among a model's parameters.
_TYPICAL_ERROR = 0.1  # Where the head starts.
_LOG_LIMIT = 5.0  # It stays within a factor of 150 of that.


def _steepness(values: jax.Array) -> jax.Array:
    """How much `[B, H, W]` changes across each pixel, in both directions together."""
    padded = jnp.pad(values, [(0, 0), (1, 1), (1, 1)], mode="edge")
    return jnp.abs(padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]) + jnp.abs(padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2])


class Uncertainty(nn.Module):
    """The expected absolute error in log depth, which is about the relative error."""

    hidden: int
    dtype: Any

    @nn.compact
    def __call__(self, log_depth: jax.Array, features: jax.Array) -> jax.Array:
        """`log_depth` is `[B, H, W]`, and `features` are on a coarser grid over the same pixels."""
        log_depth, features = jax.lax.stop_gradient((log_depth, features))
        coarse = resize_features(log_depth[..., None], features.shape[1:3]).astype(self.dtype)
        logits = Head(self.hidden, 2, self.dtype)(jnp.concatenate([features, coarse], -1))
        logits = resize_features(logits, log_depth.shape[1:])
        terms = _TYPICAL_ERROR * jnp.exp(_LOG_LIMIT * jnp.tanh(logits / _LOG_LIMIT))
        # Errors gather at depth edges, which are finer than the features' grid.
        return terms[..., 0] + terms[..., 1] * _steepness(log_depth)
