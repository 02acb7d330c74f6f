"""One prediction, and the bytes of each output format."""

import dataclasses
import io

import numpy as np
from PIL import Image, PngImagePlugin

from depthjax import images, pictures
from depthjax.errors import InputError
from depthjax.inference.point_cloud import ply
from depthjax.ops import Camera

_PNG_MAX, _JPEG_SIDE = 65535, 65500


@dataclasses.dataclass(frozen=True)
class Prediction:
    """An upright image with its depth."""

    image: np.ndarray
    depth: np.ndarray
    camera: Camera
    unit: str
    colour_range: pictures.Range  # from the model and camera, never from one frame, so that video does not flicker
    unsupervised_top: float
    uncertainty: np.ndarray | None = None
    max_uncertainty: float | None = None  # of the pixels that enter a point cloud

    def preview(self) -> np.ndarray:
        """Depth in colour, above its scale."""
        picture = pictures.depth_picture(self.depth, self.colour_range)
        return pictures.with_colour_bar(picture, self.colour_range, self.unit)

    def beyond_png(self, scale: float) -> int:
        """How many pixels are too far for a 16-bit PNG."""
        return int(np.count_nonzero(np.round(self.depth * scale) > _PNG_MAX))

    def encode(self, kind: str, png_scale: float) -> bytes:
        """The file for "npy", "png", "preview", "ply" or "uncertainty"."""
        if kind == "preview":
            if max((preview := self.preview()).shape) > _JPEG_SIDE:
                raise InputError(f"a preview can be at most {_JPEG_SIDE} pixels long; choose other formats")
            return images.encode(preview, "JPEG")
        if kind == "ply":
            trusted = self.uncertainty is None or self.uncertainty <= (self.max_uncertainty or np.inf)
            return ply(
                self.image, self.depth, self.camera, skip_top=self.unsupervised_top, unit=self.unit, trusted=trusted
            )
        buffer = io.BytesIO()
        if kind == "npy":
            np.save(buffer, self.depth)
        elif kind == "uncertainty":
            np.save(buffer, np.asarray(self.uncertainty))
        else:
            # Far pixels saturate and near ones stay above 0, which means "no measurement" in every depth PNG.
            values = np.round(self.depth * png_scale).clip(1, _PNG_MAX).astype(np.uint16)
            notes = PngImagePlugin.PngInfo()
            notes.add_text("depth_scale", f"{png_scale:g}")
            notes.add_text("unit", self.unit)
            Image.fromarray(values).save(buffer, "PNG", compress_level=1, pnginfo=notes)
        return buffer.getvalue()
