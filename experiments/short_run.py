"""The paper's V2Depth on a hundred KITTI frames, for 1,500 steps. It needs no TensorFlow."""

from ml_collections import ConfigDict

from depthjax.config import derive


def get_config() -> ConfigDict:
    """Adam at 3e-4 with 50 steps of warm-up and cosine decay, clipping at 1, and L1 on log depth, on all frames."""
    recipe = {"learning_rate": 3e-4, "schedule": "cosine", "warmup": 50 / 1500, "clip_norm": 1.0}
    return derive(
        "v2depth_kitti",
        {
            "num_steps": 1500,
            "loss.depth": "log_l1",
            **{f"optimizer.{name}": value for name, value in recipe.items()},
            "data.validation": False,
            "pipeline": "memory",
            "tensorboard": False,
        },
    )
