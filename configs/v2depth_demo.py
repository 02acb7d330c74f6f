"""What `depthjax demo` trains: a narrow V2Depth from scratch, on generated streets."""

from ml_collections import ConfigDict

from depthjax.config import derive


def get_config() -> ConfigDict:
    """Needs no download."""
    return derive(
        "v2depth_tiny",
        {
            "num_steps": 600,
            "backbone_weights": "",
            "data.sources": ("synthetic:size=64x192",),
            "model.encoder_width": 16,
            "model.encoder_blocks": (1, 1, 1, 1),
            "model.iterations": 1,
            "model.view_loss_weight": 0.1,
            "augment.max_zoom": 1.0,
            "loss.depth": "log_l1",
            "loss.gradient": 0.0,
            "optimizer.learning_rate": 2e-3,
            "optimizer.backbone_rate": 1.0,
            "pipeline": "memory",
            "checkpoint_every": 300,
            "validation.every": 300,
        },
    )
