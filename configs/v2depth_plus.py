"""V2Depth on a ResNet18, with the recipe that we recommend for a few hundred frames of your own."""

from ml_collections import ConfigDict

from depthjax.config import derive


def get_config() -> ConfigDict:
    """One backbone and a narrow refiner. docs/recipes.md gives the evidence for each part."""
    return derive(
        "default",
        {
            "num_steps": 4000,
            "model.shared_encoder": True,
            "model.features": 64,
            "model.hidden": 64,
            "model.ray_samples": 16,
            "model.stages": 2,
            "model.iterations": 2,
            "model.attention_stride": 4,
            "model.view_loss_weight": 0.02,
            "model.uncertainty": True,
            "augment.max_zoom": 1.5,
            "loss.depth": "abs_rel",
            "loss.gradient": 2.0,
            "optimizer.learning_rate": 1e-3,
            "optimizer.backbone_rate": 0.3,
            "validation.every": 500,
        },
    )
