"""How an image of any size becomes a network's input, by one rule for training, evaluation and prediction.

The input always has the training size, with the image in its middle: a network reads much of depth from how far a
pixel lies below the optical axis, and learns where that is from the borders. The image is scaled so that shapes look as
they did in training, and its edges are repeated to fill the rest.
"""

import dataclasses

import numpy as np

from depthjax.ops import Camera
from depthjax.resizing import Size, resize_image, resize_unrounded

_STRETCH = 0.03  # An aspect ratio this close to the input's is stretched to it; KITTI's frames differ by 1%.


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where an image lands: resized from `source` to `size`, in the middle of a `canvas`."""

    source: Size
    size: Size
    canvas: Size

    @property
    def corner(self) -> tuple[int, int]:
        """The canvas's row and column at which the image starts; negative where it is cut."""
        return (self.canvas[0] - self.size[0]) // 2, (self.canvas[1] - self.size[1]) // 2

    @property
    def window(self) -> tuple[slice, slice]:
        """The part of the canvas that shows the image, if it is not cut."""
        top, left = self.corner
        return slice(top, top + self.size[0]), slice(left, left + self.size[1])

    def camera(self, camera: Camera) -> Camera:
        """The camera of the canvas."""
        top, left = self.corner
        return camera.resized(self.size[1] / self.source[1], self.size[0] / self.source[0]).cropped(-left, -top)

    def padding(self) -> list[tuple[int, int]]:
        """What `pad` needs for the rows and the columns."""
        sides = zip(self.corner, self.size, self.canvas, strict=True)
        return [(max(start, 0), max(room - size - start, 0)) for start, size, room in sides]

    def on_canvas(self, resized: np.ndarray, *, repeat_edge: bool) -> np.ndarray:
        """Cuts or pads an array that already has `size`."""
        kept = resized[max(-self.corner[0], 0) :][: self.canvas[0]]
        widths = self.padding() + [(0, 0)] * (resized.ndim - 2)
        return np.pad(kept, widths, mode="edge") if repeat_edge else np.pad(kept, widths)

    def image(self, image: np.ndarray, *, rounded: bool = True) -> np.ndarray:
        """The network's input. Unless `rounded`, it is float32."""
        return self.on_canvas((resize_image if rounded else resize_unrounded)(image, self.size), repeat_edge=True)


@dataclasses.dataclass(frozen=True)
class Framing:
    """The input that a model was trained on."""

    height: int
    width: int
    pixel_aspect: float  # fy / fx of the network's input

    def _rows(self, source: Size, camera: Camera) -> float:
        """The image's height at the input's width."""
        rows = source[0] * self.width / source[1] * self.pixel_aspect * camera.fx / camera.fy
        return self.height if abs(rows / self.height - 1) < _STRETCH else rows

    def for_training(self, source: Size, camera: Camera) -> Placement:
        """At the full width. An image that is too tall loses rows."""
        return Placement(source, (max(round(self._rows(source, camera)), 1), self.width), (self.height, self.width))

    def for_prediction(self, source: Size, camera: Camera) -> Placement:
        """The whole image. One that is too tall is shrunk, which the focal-length rule makes up for."""
        rows = self._rows(source, camera)
        shrink = min(1.0, self.height / rows)
        size = max(round(rows * shrink), 1), max(round(self.width * shrink), 1)
        return Placement(source, size, (self.height, self.width))
