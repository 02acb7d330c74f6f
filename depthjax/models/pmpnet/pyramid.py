"""The feature pyramid: F1 at 1/6 and F2 at 1/12."""

import flax.linen as nn
import jax

from depthjax.errors import require_choice
from depthjax.models.backbones import BACKBONES, OnBackbone
from depthjax.models.backbones.resnet import block_class, normalised_conv
from depthjax.models.layers import dense
from depthjax.resizing import resize_features

FINE, COARSE = 6, 12


class Pyramid(OnBackbone):
    """Returns F1 and F2 with `features` channels, both on the 1/6 grid. The paper's `backbone` is "residual"."""

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool) -> tuple[jax.Array, jax.Array]:
        require_choice("model.backbone", self.backbone, ("residual", *BACKBONES))
        fine, coarse = ((x.shape[1] // stride, x.shape[2] // stride) for stride in (FINE, COARSE))
        if self.backbone in BACKBONES:
            require_choice("the length of model.encoder_blocks", len(self.blocks), (3, 4))
            levels = self.levels(x, train=train)
        else:
            require_choice("the length of model.encoder_blocks", len(self.blocks), (3,))
            levels = [dense(self.features, self.dtype)(level) for level in self._residual(x, train)]
        return resize_features(levels[0], fine), resize_features(resize_features(levels[1], coarse), fine)

    @nn.nowrap
    def _residual(self, x: jax.Array, train: bool) -> list[jax.Array]:
        """After AANet: a stem of stride 3, then stages at 1/3, 1/6 and 1/12."""
        x = nn.relu(normalised_conv(self, train)("stem", x, self.width, 7, stride=3))
        levels = []
        for stage, count in enumerate(self.blocks):
            for block in range(count):
                stride = 2 if stage > 0 and block == 0 else 1
                # One image has no match to look up, so the last stage dilates to see the scene's layout instead.
                dilation = 2 ** (block % 4) if stage == 2 else 1
                options = self.width * 2**stage, stride, dilation, train, self.dtype, self.axis_name
                x = block_class(self.remat)(*options, name=f"stage{stage}_{block}")(x)
            levels.append(x)
        return levels[1:]
