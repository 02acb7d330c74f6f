"""Every component of PMPNet, small enough to train on two CPU cores."""

from ml_collections import ConfigDict

from depthjax.config import derive


def get_config() -> ConfigDict:
    """The first three stages of an ImageNet ResNet18 stand in for the paper's pyramid."""
    return derive(
        "v2depth_tiny",
        {
            "model": "PMPNet",
            "num_steps": 1000,
            "data.image_size": (72, 216),
            "model.backbone": "resnet18",
            "model.encoder_width": 64,
            "model.encoder_blocks": (2, 2, 2),
            "model.features": 32,
            "model.shifts": 12,
            "checkpoint_every": 250,
            "validation.every": 250,
        },
    )
