"""A second view of the scene: what the data supplies and a model may use."""

from typing import Any, NamedTuple

import numpy as np

from depthjax.ops import Pose

SECOND_VIEWS = ("right", "next")
IDENTITY = Pose(np.eye(3, dtype=np.float32), np.zeros(3, np.float32))


class View(NamedTuple):
    """The right image of a stereo pair, or the next frame of a video, taken with the reference view's intrinsics.

    All fields carry the same leading batch axes.
    """

    image: Any  # [..., H, W, 3]
    pose: Pose  # from the reference camera to this one
    present: Any = True  # false where an example has no second view, and the other fields are filler
    posed: Any = True  # false where the pose is unknown, and `pose` is filler
