"""PMPNet on KITTI's Eigen split, as in section IV-A of the paper."""

from ml_collections import ConfigDict

from depthjax.config import derive


def get_config() -> ConfigDict:
    """60 epochs of 10,000 frames (our subset), with the rate halved every 10 from the 20th."""
    return derive(
        "default",
        {
            "model": "PMPNet",
            "backbone_weights": "",
            "num_steps": 60 * 10_000 // 4,
            "data.split": "train:10000",
            "data.image_size": (336, 960),
            "loss.depth": "l1",
            "optimizer.learning_rate": 1e-3,
            "optimizer.schedule": "step",
            "optimizer.decay_at": (2 / 6, 3 / 6, 4 / 6, 5 / 6),
            "optimizer.warmup": 0.0,
            "optimizer.clip_norm": 0.0,
            "checkpoint_every": 2500,
            "validation.every": 2500,
            "validation.protocol": "kitti_bts",
        },
    )
