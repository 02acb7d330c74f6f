"""Every component of V2Depth, small enough to train on two CPU cores."""

from ml_collections import ConfigDict

from depthjax.config import derive


def get_config() -> ConfigDict:
    """The first three stages of an ImageNet ResNet18, and a narrow refiner."""
    return derive(
        "default",
        {
            "num_steps": 700,
            "data.image_size": (80, 256),
            "model.encoder_blocks": (2, 2, 2),
            "model.features": 32,
            "model.hidden": 32,
            "model.ray_samples": 16,
            "model.stages": 2,
            "model.iterations": 2,
            "augment.max_zoom": 1.4,
            "optimizer.learning_rate": 5e-4,
            "checkpoint_every": 250,
            "validation.every": 250,
        },
    )
