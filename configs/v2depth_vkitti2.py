"""V2Depth on Virtual KITTI 2 (Table 3). Score it with --split test:193 --protocol plain."""

from ml_collections import ConfigDict

from depthjax.config import derive


def get_config() -> ConfigDict:
    """The paper's 1,700 pairs are unpublished, so the subset is ours."""
    return derive(
        "v2depth_kitti",
        {
            "num_steps": 100 * 1700 // 4,
            "data.split": "train:1700",
            "data.max_depth": 100.0,
            "validation.protocol": "plain",
        },
    )
