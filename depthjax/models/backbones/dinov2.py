"""DINOv2 (Oquab et al., 2023): a vision transformer on patches of 14 pixels. Tokens are `[B, 1 + patches, C]`."""

import re
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from depthjax.models.layers import default_init, dense
from depthjax.ops.attention import Attention
from depthjax.resizing import resize_features

PATCH = 14
_TRAINED_GRID = 37  # The published position embeddings are for 518 by 518 pixels.
_HEAD_CHANNELS = 64  # At every published size.
_PUBLISHED = {
    "patches": "embeddings.patch_embeddings.projection",
    "cls_token": "embeddings.cls_token",
    "positions": "embeddings.position_embeddings",
    **{name: f"attention.attention.{name}" for name in ("query", "key", "value")},
    "out": "attention.output.dense",
    **{name: f"mlp.{name}" for name in ("fc1", "fc2")},
    **{f"gain{index}": f"layer_scale{index}.lambda1" for index in (1, 2)},
}


def _norm(name: str, dtype: Any) -> nn.LayerNorm:
    return nn.LayerNorm(1e-6, dtype, name=name)


class Block(nn.Module):
    """Attention, then an MLP. The sum that they add to stays float32."""

    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, tokens, width = x.shape
        gain1, gain2 = (self.param(name, nn.initializers.ones, (width,)) for name in ("gain1", "gain2"))
        y = _norm("norm1", self.dtype)(x)
        query, key, value = (
            dense(width, self.dtype, name=name)(y).reshape(batch, tokens, -1, min(width, _HEAD_CHANNELS)).swapaxes(1, 2)
            for name in ("query", "key", "value")
        )
        y = Attention.of(query, key).mix(value).swapaxes(1, 2).reshape(x.shape)
        x += gain1 * dense(width, self.dtype, name="out")(y)
        y = nn.gelu(dense(4 * width, self.dtype, name="fc1")(_norm("norm2", self.dtype)(x)), approximate=False)
        return x + gain2 * dense(width, self.dtype, name="fc2")(y)


class DINOv2(nn.Module):
    """Returns the normalised patch features after each group of `blocks`. The defaults are the small model's.

    An image is first stretched to the nearest whole number of patches. The base model has `width` 768, and the large
    one 1024 and 24 blocks in all.
    """

    width: int = 384
    blocks: tuple[int, ...] = (3, 3, 3, 3)  # fewer in all keep the leading ones
    remat: bool = False
    dtype: Any = jnp.float32
    axis_name: str | None = None  # unused: there are no batch statistics

    @staticmethod
    def published_name(modules: Sequence[str]) -> str:
        """What transformers calls the module, or the lone parameter, at this path."""
        return ".".join(_PUBLISHED.get(name) or re.sub(r"^block_", "encoder.layer.", name) for name in modules)

    @staticmethod
    def pyramid(levels: list[jax.Array], features: int, dtype: Any) -> list[jax.Array]:
        """Levels at 1/7 and 1/14. Each quarter of a patch has its own projection, as interpolating would blur it."""
        batch, height, width, _ = levels[0].shape
        quarters = nn.gelu(dense(4 * features, dtype)(jnp.concatenate(levels, -1)))
        quarters = quarters.reshape(batch, height, width, 2, 2, features).swapaxes(2, 3)
        return [quarters.reshape(batch, 2 * height, 2 * width, features), levels[-1]]

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool = False, counted: int | None = None) -> list[jax.Array]:
        grid = tuple(max(round(side / PATCH), 1) for side in x.shape[1:3])
        embed = nn.Conv(
            self.width, (PATCH, PATCH), PATCH, "VALID", dtype=self.dtype, kernel_init=default_init, name="patches"
        )
        patches = embed(resize_features(x, (grid[0] * PATCH, grid[1] * PATCH)))
        first = self.param("cls_token", nn.initializers.normal(0.02), (1, 1, self.width))
        positions = self.param("positions", nn.initializers.normal(0.02), (1, 1 + _TRAINED_GRID**2, self.width))
        trained = positions[0, 1:].reshape(_TRAINED_GRID, _TRAINED_GRID, self.width)
        placed = patches + jax.image.resize(trained, (*grid, self.width), "cubic-pytorch", antialias=False)
        first = jnp.broadcast_to(first + positions[:, :1], (x.shape[0], 1, self.width))
        tokens = jnp.concatenate([first, placed.reshape(x.shape[0], -1, self.width)], 1)

        block: Any = nn.remat(Block) if self.remat else Block
        norm, levels = _norm("layernorm", self.dtype), []
        for group, count in enumerate(self.blocks):
            for index in range(count):
                tokens = block(self.dtype, name=f"block_{sum(self.blocks[:group]) + index}")(tokens)
            levels.append(norm(tokens[:, 1:]).reshape(patches.shape))
        return levels
