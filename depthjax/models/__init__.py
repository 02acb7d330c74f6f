"""Flax linen modules with plain `init` and `apply`. `interface` says what a model of your own must offer."""

from depthjax.models.backbones import DINOv2, ResNet18
from depthjax.models.interface import DepthOutput
from depthjax.models.pmpnet import PMPNet
from depthjax.models.v2depth import V2Depth
from depthjax.views import View

__all__ = ["DINOv2", "DepthOutput", "PMPNet", "ResNet18", "V2Depth", "View"]
