"""How an image of any size becomes a network's input, by one rule for training, evaluation and prediction.

The image is scaled to the training width, and its height follows, so shapes look as they did in training.
Rows are then added on top, or in training cut evenly, to reach one of a few fixed sizes.
"""

import dataclasses
import math

import numpy as np

from depthjax.ops import Camera
from depthjax.resizing import Size, resize_image

_STRETCH = 0.03  # A height this close to a fixed size is stretched to it; KITTI's frames differ by 1%.
_STEP = 32  # Fixed sizes lie this far apart, or a quarter of the training height if that is more.
_MOST_ROWS = 2  # An image is shrunk further if it would be taller than this many training heights.


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where an image lands: resized to `size`, then shifted down by `top` rows on a `canvas`."""

    source: Size
    size: Size
    canvas: Size
    top: int  # negative when rows are cut

    def camera(self, camera: Camera) -> Camera:
        """The camera of the canvas."""
        return camera.resized(self.size[1] / self.source[1], self.size[0] / self.source[0]).cropped(0, -self.top)

    def padding(self) -> list[tuple[int, int]]:
        """What `pad` needs for the rows and the columns."""
        return [(max(self.top, 0), 0), (0, self.canvas[1] - self.size[1])]

    def on_canvas(self, resized: np.ndarray, *, repeat_edge: bool) -> np.ndarray:
        """Cuts or pads an array that already has `size`."""
        kept = resized[max(-self.top, 0) :][: self.canvas[0]]
        widths = self.padding() + [(0, 0)] * (resized.ndim - 2)
        return np.pad(kept, widths, mode="edge") if repeat_edge else np.pad(kept, widths)

    def image(self, image: np.ndarray, *, rounded: bool = True) -> np.ndarray:
        """The network's input."""
        return self.on_canvas(resize_image(image, self.size, rounded=rounded), repeat_edge=True)

    @property
    def window(self) -> tuple[slice, slice]:
        """The part of the canvas that shows the image, if no rows were cut."""
        return slice(self.top, None), slice(0, self.size[1])


@dataclasses.dataclass(frozen=True)
class Framing:
    """The input that a model was trained on."""

    height: int
    width: int
    pixel_aspect: float  # fy / fx of the network's input

    def _rows(self, source: Size, camera: Camera) -> float:
        return source[0] * self.width / source[1] * self.pixel_aspect * camera.fx / camera.fy

    def for_training(self, source: Size, camera: Camera) -> Placement:
        """Always the training size."""
        rows = self._rows(source, camera)
        height = self.height if abs(rows / self.height - 1) < _STRETCH else max(round(rows), 1)
        spare = self.height - height
        return Placement(source, (height, self.width), (self.height, self.width), spare if spare > 0 else spare // 2)

    def for_prediction(self, source: Size, camera: Camera) -> Placement:
        """The whole image, on one of at most eight canvases."""
        rows = self._rows(source, camera)
        shrink = min(1.0, _MOST_ROWS * self.height / rows)
        rows *= shrink
        step = max(_STEP, self.height // 4)
        steps = max(math.ceil((rows / (1 + _STRETCH) - self.height) / step), -((self.height - 1) // step))
        canvas = self.height + steps * step
        height = canvas if abs(rows / canvas - 1) < _STRETCH else min(max(round(rows), 1), canvas)
        return Placement(source, (height, max(round(self.width * shrink), 1)), (canvas, self.width), canvas - height)
