"""V2Depth on DrivingStereo (Table 4). Score it with --split test:500 --protocol plain."""

from ml_collections import ConfigDict

from depthjax.config import derive


def get_config() -> ConfigDict:
    """The paper's 7,251 pairs are unpublished, so the subset is ours."""
    return derive(
        "v2depth_kitti",
        {
            "num_steps": 100 * 7251 // 4,
            "data.split": "train:7251",
            "validation.protocol": "plain",
        },
    )
