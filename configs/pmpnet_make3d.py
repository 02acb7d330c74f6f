"""PMPNet on Make3D (Table II). The paper fine-tunes: add --config.init_from=KITTI_RUN."""

from ml_collections import ConfigDict

from depthjax.config import derive


def get_config() -> ConfigDict:
    """60 epochs of the 400 training images, whose middle 2:1 strip fills the input."""
    return derive(
        "pmpnet_kitti",
        {
            "num_steps": 60 * 400 // 4,
            "data.split": "train",
            "data.pixel_aspect": (336 / 852) / (960 / 1704),
            "checkpoint_every": 500,
            "validation.every": 500,
            "validation.protocol": "make3d_c1",
        },
    )
