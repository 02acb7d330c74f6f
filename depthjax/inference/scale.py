"""Fixing the scale of a depth map from a few measurements, instead of from the focal length."""

import math
from collections.abc import Sequence

import numpy as np

from depthjax.errors import InputError

Known = tuple[float, float, float]  # column, row, and depth in metres


def fit_scale(depth: np.ndarray, known: Sequence[Known]) -> float:
    """The factor that takes `depth` to the `known` depths. As a median, it survives one bad point in three."""
    if not len(known):
        raise InputError("fitting the scale needs at least one known depth")
    height, width = depth.shape
    for x, y, metres in known:
        if not (-0.5 < x < width - 0.5 and -0.5 < y < height - 0.5 and 0 < metres < math.inf):
            raise InputError(f"{x:g},{y:g},{metres:g} is not a column, row and depth in a {width}x{height} image")
    return float(np.exp(np.median([math.log(metres / depth[round(y), round(x)]) for x, y, metres in known])))
