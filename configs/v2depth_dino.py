"""`v2depth_plus` on DINOv2-small."""

from ml_collections import ConfigDict

from depthjax.config import derive


def get_config() -> ConfigDict:
    """The backbone learns at 2e-5."""
    return derive(
        "v2depth_plus",
        {
            "num_steps": 3000,
            "model.backbone": "dinov2",
            "model.encoder_width": 384,
            "model.encoder_blocks": (9, 1, 1, 1),  # Features from the last four layers.
            "backbone_weights": "facebook/dinov2-small",
            "optimizer.learning_rate": 3e-4,
            "optimizer.backbone_rate": 2e-5 / 3e-4,
        },
    )
