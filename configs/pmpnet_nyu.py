"""PMPNet on NYU Depth v2 (Table III)."""

from ml_collections import ConfigDict

from depthjax.config import derive


def get_config() -> ConfigDict:
    """The KITTI recipe on 10,000 frames (our subset), at the camera's resolution."""
    return derive(
        "pmpnet_kitti",
        {
            "data.image_size": (480, 640),
            "data.max_depth": 10.0,
            "validation.protocol": "nyu_eigen",
        },
    )
