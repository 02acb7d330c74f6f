"""The quickest V2Depth that keeps the simulator and the refiner."""

from ml_collections import ConfigDict

from depthjax.config import derive


def get_config() -> ConfigDict:
    """`v2depth_plus` with one stage of two iterations, and no uncertainty."""
    return derive("v2depth_plus", {"model.stages": 1, "model.uncertainty": False})
