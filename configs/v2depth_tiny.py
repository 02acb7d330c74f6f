"""Every component of V2Depth, small enough to train on two CPU cores."""

from ml_collections import ConfigDict

from depthjax.config import derive


def get_config() -> ConfigDict:
    """The first three stages of an ImageNet ResNet18, and a narrow refiner."""
    return derive(
        "default",
        {
            "num_steps": 900,
            "data.image_size": (64, 192),
            "model.encoder_blocks": (2, 2, 2),
            "model.features": 32,
            "model.hidden": 32,
            "model.ray_samples": 16,
            "model.stages": 2,
            "model.iterations": 2,
            "model.view_loss_weight": 0.02,  # At this size KITTI's disparity is mostly below one feature cell.
            "augment.max_zoom": 1.5,  # Not level zoom, which fails where the horizon moves; see docs/recipes.md.
            "loss.depth": "abs_rel",
            "loss.gradient": 2.0,
            "optimizer.learning_rate": 1e-3,
            "optimizer.backbone_rate": 0.3,
            "checkpoint_every": 300,
            "validation.every": 300,
        },
    )
