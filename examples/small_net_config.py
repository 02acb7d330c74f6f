"""depthjax train --config examples/small_net_config.py --workdir runs/small"""

from pathlib import Path

from ml_collections import ConfigDict

from depthjax.config import derive


def get_config() -> ConfigDict:
    """The demo's data and recipe, with another model."""
    model = f"{Path(__file__).absolute().with_name('small_net.py')}:SmallNet"
    return derive("v2depth_demo", {"model": model, "model.features": 24, "optimizer.learning_rate": 1e-2})
