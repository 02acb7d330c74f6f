"""V2Depth on KITTI's Eigen split, as in section 4.2 of the paper."""

from ml_collections import ConfigDict

from depthjax.config import derive


def get_config() -> ConfigDict:
    """100 epochs of the paper's 23,488 pairs, with the rate halved every 30."""
    return derive(
        "default",
        {
            "num_steps": 100 * 23_488 // 4,
            "model.depth_range": (2.0, 100.0),
            "model.surface_weight": 0.0,
            "loss.depth": "l1",
            "optimizer.learning_rate": 2e-4,
            "optimizer.schedule": "step",
            "optimizer.warmup": 0.0,
            "optimizer.clip_norm": 0.0,
            "checkpoint_every": 5000,
            "validation.every": 5000,
            "validation.protocol": "kitti_bts",
        },
    )
