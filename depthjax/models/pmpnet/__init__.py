"""PMPNet: Pixel Movement Prediction Network for Monocular Depth Estimation in Dynamic Scenes."""

from depthjax.models.pmpnet.model import PMPNet

__all__ = ["PMPNet"]
