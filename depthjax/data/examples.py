"""A decoded frame, at the size in which it was supplied."""

import dataclasses

import numpy as np

from depthjax.data.frames import Asset, Frame
from depthjax.errors import InputError
from depthjax.ops import Camera
from depthjax.views import IDENTITY, View


@dataclasses.dataclass(frozen=True)
class Example:
    """What training and evaluation see of any dataset."""

    name: str
    scene: str
    image: np.ndarray  # uint8 [H, W, 3]
    camera: Camera
    depth: np.ndarray | None  # float32 metres over the image's field of view, 0 without a measurement
    truth_type: str | None  # a key of `Dataset.truth_types`, which says what the depth is
    metric: bool
    view: View | None


def _size(array: np.ndarray) -> str:
    return f"{array.shape[1]}x{array.shape[0]}"


def load_image(frame: Frame) -> np.ndarray:
    """Decodes the image, which must have the size that its camera is for."""
    image = frame.image.load()
    if frame.size and image.shape[:2] != frame.size:
        raise InputError(
            f"{frame.image.origin}: is {_size(image)}, but its camera is for {frame.size[1]}x{frame.size[0]}"
        )
    return image


def load_truth(frame: Frame, asset: Asset, image: np.ndarray) -> np.ndarray:
    """Decodes a truth map, whose shape must suit the image."""
    depth = asset.load()
    allowed = [(image.shape[0] * multiple, image.shape[1] * multiple) for multiple in frame.truth_sizes]
    if allowed and depth.shape not in allowed:
        raise InputError(f"{asset.origin}: is {_size(depth)}, but its image {frame.image.origin} is {_size(image)}")
    return depth


def load_view_image(frame: Frame, asset: Asset, image: np.ndarray) -> np.ndarray:
    """Decodes a second view, which must have the image's size."""
    second = asset.load()
    if second.shape != image.shape:
        raise InputError(f"{asset.origin}: is {_size(second)}, but its partner {frame.image.origin} is {_size(image)}")
    return second


def load_example(frame: Frame, truth_type: str | None = None, second_view: str | None = None) -> Example:
    """Decodes the image, and the named truth and second view if the frame has them."""
    image = load_image(frame)
    truth = frame.truths.get(truth_type or "")
    view = None
    if source := frame.views.get(second_view or ""):
        view = View(load_view_image(frame, source.image, image), source.pose or IDENTITY, posed=source.pose is not None)
    depth = load_truth(frame, truth, image) if truth else None
    return Example(frame.name, frame.scene, image, frame.camera, depth, truth_type, frame.metric, view)
