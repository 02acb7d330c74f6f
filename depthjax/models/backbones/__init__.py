"""Networks that can start from published weights, behind one interface.

A backbone has the fields `(width, blocks, remat, dtype, axis_name)` and is called as
`backbone(x, train=..., counted=...)` on normalised images of any size. It returns one map per entry of `blocks`,
shallowest first, each covering the whole image, and its static `pyramid` turns those into levels that halve from about
1/8. Its module is named after its key in `BACKBONES`, which is how weights and the optimiser find it.
"""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax

from depthjax.errors import require_choice
from depthjax.models.backbones.dinov2 import DINOv2
from depthjax.models.backbones.resnet import ResNet18
from depthjax.models.layers import dense
from depthjax.resizing import resize_features

BACKBONES: dict[str, Any] = {"resnet18": ResNet18, "dinov2": DINOv2}


def backbone_in(path: Sequence[Any]) -> str | None:
    """The backbone that the variable at `path` belongs to."""
    return next((name for name in path if name in BACKBONES), None)


class OnBackbone(nn.Module):
    """The base of a module that builds on a backbone."""

    backbone: str
    width: int
    blocks: tuple[int, ...]
    features: int
    remat: bool
    dtype: Any
    axis_name: str | None

    @nn.nowrap
    def levels(self, x: jax.Array, *, train: bool, counted: int | None = None) -> list[jax.Array]:
        """Maps with `features` channels at about 1/8, 1/16 and beyond. Each includes all coarser ones."""
        require_choice("model.backbone", self.backbone, BACKBONES)
        options = self.width, self.blocks, self.remat, self.dtype, self.axis_name
        backbone = BACKBONES[self.backbone](*options, name=self.backbone)
        levels = backbone.pyramid(backbone(x, train=train, counted=counted), self.features, self.dtype)
        fused = [dense(self.features, self.dtype)(level) for level in levels]
        for index in reversed(range(len(fused) - 1)):
            fused[index] += resize_features(fused[index + 1], fused[index].shape[1:3])
        return fused
