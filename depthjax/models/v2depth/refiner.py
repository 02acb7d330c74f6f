"""The 3DVA refiner (section 3.3): attention over the cost map, and a GRU that updates depth.

Everything is on the feature grid. `log_depth` is `[B, H, W]`, relative to the middle of the model's range.
What depends on the context alone is computed once, in `start`, and reused by every iteration.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from depthjax.models.layers import Head, conv, dense, position_features
from depthjax.ops.attention import Attention
from depthjax.ops.devices import final_on_cuda, unfused
from depthjax.resizing import resize_features


class Context(NamedTuple):
    """What all iterations share."""

    gates: list[jax.Array]  # the context's and the pose's terms in the two halves of the GRU, [B, H, W, 3 * hidden]
    attention: Attention | None  # from each of the H * W cells to every pooled one


def pooled_grid(grid: tuple[int, ...], stride: int) -> tuple[int, ...]:
    """About `stride` times fewer rows and columns."""
    return tuple(-(-side // stride) for side in grid)


def _pooled(x: jax.Array, stride: int) -> jax.Array:
    return resize_features(x, pooled_grid(x.shape[1:3], stride))


def _cells(x: jax.Array) -> jax.Array:
    return x.reshape(x.shape[0], -1, x.shape[-1])


class AttentionWeights(nn.Module):
    """softmax(Q K^T) of Eq. 6, with a position embedding as the paper's LGE."""

    features: int
    stride: int
    dtype: Any

    @nn.compact
    def __call__(self, context: jax.Array) -> Attention:
        _, height, width, _ = context.shape
        position = dense(self.features, self.dtype, use_bias=False, name="position")(position_features(height, width))

        def embed(name: str, stride: int) -> jax.Array:
            x = dense(self.features, self.dtype, use_bias=False, name=name)(context) + position
            # Unnormalised, the logits grow until every query attends to one and the same cell.
            return _cells(nn.LayerNorm(dtype=self.dtype, use_bias=False, name=f"{name}_norm")(_pooled(x, stride)))

        return Attention.of(embed("query", 1), embed("key", self.stride))


class GRUHalf(nn.Module):
    """One direction of a separable ConvGRU."""

    size: tuple[int, int]
    dtype: Any

    @nn.compact
    def __call__(self, state: jax.Array, x: jax.Array, fixed: jax.Array) -> jax.Array:
        hidden = state.shape[-1]
        both = unfused(jnp.concatenate([state, x], -1))
        if final_on_cuda():  # Read from there, the two need no arrays of their own, nor kernels to write them.
            state, x = both[..., :hidden], both[..., hidden:]
        gates = conv(2 * hidden, self.size, self.dtype, use_bias=False)(both)
        update, reset = jnp.split(nn.sigmoid(gates + fixed[..., hidden:]), 2, -1)
        proposal = conv(hidden, self.size, self.dtype, use_bias=False)(jnp.concatenate([reset * state, x], -1))
        return state + update * (nn.tanh(proposal + fixed[..., :hidden]) - state)


class Refiner(nn.Module):
    """One set of weights for all stages and iterations."""

    hidden: int
    cost_features: int
    attention: bool
    attention_stride: int
    dtype: Any

    def setup(self) -> None:
        sizes = ((1, 5), (5, 1))
        self.context_gates = [conv(3 * self.hidden, size, self.dtype) for size in sizes]
        self.pose_gates = dense(3 * self.hidden, self.dtype, use_bias=False)
        self.gru = [GRUHalf(size, self.dtype) for size in sizes]
        self.cost_layers = [conv(self.cost_features, 3, self.dtype) for _ in range(2)]
        self.depth_layer = conv(self.cost_features // 4, 3, self.dtype)
        self.update_head = Head(self.hidden // 2, 1, self.dtype)
        if self.attention:
            self.attention_weights = AttentionWeights(self.cost_features, self.attention_stride, self.dtype)
            self.value = dense(self.cost_features, self.dtype, use_bias=False)

    def start(self, features: jax.Array, translation: jax.Array) -> tuple[jax.Array, Context]:
        """Splits the context network's `2 * hidden` features into the first state and the fixed context."""
        state, context = jnp.split(features, 2, -1)
        context = nn.relu(context)
        pose = self.pose_gates(translation)[:, None, None]
        # cuDNN would take the pose as a whole second image.
        gates = [unfused(layer(context)) + pose for layer in self.context_gates]
        return nn.tanh(state), Context(gates, self.attention_weights(context) if self.attention else None)

    def __call__(
        self, state: jax.Array, context: Context, cost: jax.Array, log_depth: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """One iteration. Returns the new state and the change in log depth."""
        x = cost
        for layer in self.cost_layers:
            x = nn.relu(layer(x))
        if context.attention is not None:
            values = _cells(self.value(_pooled(x, self.attention_stride)))
            x += context.attention.mix(values).reshape(x.shape)  # Eq. 6
        x = jnp.concatenate([x, nn.relu(self.depth_layer(log_depth[..., None]))], -1)
        for half, fixed in zip(self.gru, context.gates, strict=True):
            state = half(state, x, fixed)
        return state, self.update_head(state)[..., 0]
