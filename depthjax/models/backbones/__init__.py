"""Networks that can start from published weights, behind one interface.

A backbone has the fields `(width, blocks, remat, dtype, axis_name)` and is called as
`backbone(x, train=..., counted=...)` on normalised images of any size. It returns one map per entry of `blocks`,
shallowest first, each covering the whole image. Its module is named after its key in `BACKBONES`, which is how
weights and the optimiser find it.
"""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from depthjax.errors import require_choice
from depthjax.models.backbones.dinov2 import DINOv2
from depthjax.models.backbones.resnet import ResNet18
from depthjax.models.layers import dense, resize

BACKBONES: dict[str, Any] = {"resnet18": ResNet18, "dinov2": DINOv2}


def backbone_in(path: Sequence[Any]) -> str | None:
    """The backbone that the variable at `path` belongs to."""
    return next((name for name in path if name in BACKBONES), None)


def _top_down(levels: Sequence[jax.Array], features: int, dtype: Any) -> list[jax.Array]:
    """Projects each level, finest first, to `features` channels, and adds all coarser ones to it."""
    fused = [dense(features, dtype)(level) for level in levels]
    for index in reversed(range(len(fused) - 1)):
        fused[index] += resize(fused[index + 1], fused[index].shape[1:3])
    return fused


def _quartered(patches: jax.Array, features: int, dtype: Any) -> jax.Array:
    """Splits each cell into four, each with a projection of its own. Interpolating would blur what a patch knows."""
    batch, height, width, _ = patches.shape
    cells = nn.gelu(dense(4 * features, dtype)(patches)).reshape(batch, height, width, 2, 2, features)
    return cells.swapaxes(2, 3).reshape(batch, 2 * height, 2 * width, features)


def backbone_features(owner: Any, x: jax.Array, *, train: bool, counted: jax.Array | None = None) -> list[jax.Array]:
    """Maps with `owner.features` channels at about 1/8, 1/16 and beyond. Call it inside the compact module `owner`.

    That has the fields `backbone`, `features`, and those of a backbone.
    """
    require_choice("model.backbone", owner.backbone, BACKBONES)
    options = owner.width, owner.blocks, owner.remat, owner.dtype, owner.axis_name
    levels = BACKBONES[owner.backbone](*options, name=owner.backbone)(x, train=train, counted=counted)
    if owner.backbone == "dinov2":  # All its levels are at 1/14.
        return _top_down(
            [_quartered(jnp.concatenate(levels, -1), owner.features, owner.dtype), levels[-1]],
            owner.features,
            owner.dtype,
        )
    return _top_down(levels[1:], owner.features, owner.dtype)
