"""KITTI-style calibration files, whose lines are `key: numbers`."""

from pathlib import Path

import numpy as np

from depthjax import files
from depthjax.errors import InputError
from depthjax.ops import Camera


class Calibration:
    """The matrices of one file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        lines = (line.partition(":") for line in files.read_text(path).splitlines())
        self._values = {key.strip(): values for key, _, values in lines}

    def matrix(self, key: str, *shape: int) -> np.ndarray:
        """The numbers after `key`, in row-major order."""
        try:
            return np.array(self._values[key].split(), float).reshape(shape)
        except (KeyError, ValueError) as error:
            raise InputError(f"{self.path}: needs a line '{key}:' with {np.prod(shape)} numbers") from error

    def camera(self, key: str) -> Camera:
        """The intrinsics in a 3x4 projection matrix."""
        return Camera(*self.matrix(key, 3, 4)[(0, 1, 0, 1), (0, 1, 2, 2)].tolist())

    def size(self, key: str) -> tuple[int, int]:
        """An image's height and width, which the file gives the other way round."""
        width, height = self.matrix(key, 2)
        return int(height), int(width)

    def kitti_baseline(self) -> float:
        """The distance between KITTI's two colour cameras."""
        left, right = self.matrix("P_rect_02", 3, 4), self.matrix("P_rect_03", 3, 4)
        return float((left[0, 3] - right[0, 3]) / left[0, 0])
