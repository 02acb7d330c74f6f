"""Named protocols. One fixes the scoring: region, range, resizing, flip and scaling. It never resizes truth."""

import dataclasses
import math
import types
from typing import Literal

import numpy as np

from depthjax.errors import InputError, require_choice
from depthjax.resizing import Size, resize_bilinear

Window = tuple[slice, slice]
KB_SIZE = (352, 1216)
MAKE3D_GRID = (55, 305)
MAKE3D_STRIP = (710 / 2272, 1562 / 2272)  # The image rows, as shares of the height, that grid rows 17:38 stand for.

_REGIONS = {
    "whole": "the whole frame",
    "garg": "Garg crop of the whole frame",
    "kb_garg": "Garg crop of the 352x1216 kb crop",
    "nyu": "rows 45:471, columns 41:601",
    "make3d": "grid rows 17:38, against image rows 710:1562",
}
_RESIZING = {
    "depth": "bilinear on depth",
    "corners": "bilinear on depth, corners aligned",
    "inverse": "bilinear on inverse depth",
    "nearest": "nearest",
}


def kb_window(size: Size) -> Window:
    """The bottom 352 rows and middle 1216 columns of a KITTI frame."""
    if size[0] < KB_SIZE[0] or size[1] < KB_SIZE[1]:
        raise InputError(f"the truth is {size[1]}x{size[0]}, too small for this protocol's 1216x352 KITTI crop")
    left = (size[1] - KB_SIZE[1]) // 2
    return slice(size[0] - KB_SIZE[0], size[0]), slice(left, left + KB_SIZE[1])


def _garg(height: int, width: int, top: int = 0, left: int = 0) -> Window:
    rows = slice(top + int(0.40810811 * height), top + int(0.99189189 * height))
    return rows, slice(left + int(0.03594771 * width), left + int(0.96405229 * width))


def _ramp_blend(plain: np.ndarray, mirrored: np.ndarray) -> np.ndarray:
    """The mean of two predictions, but at each side only the one that saw that side on its right."""
    left = 1 - np.clip(20 * (np.linspace(0, 1, plain.shape[1]) - 0.05), 0, 1)
    right = left[::-1]
    return left * mirrored + right * plain + (1 - left - right) * (plain + mirrored) / 2


def _inverse(depth: np.ndarray) -> np.ndarray:
    return 1 / np.maximum(depth, 1e-12)


@dataclasses.dataclass(frozen=True)
class Protocol:
    """How a prediction is scored. Truth counts if it lies strictly between `min_depth` and `max_depth`."""

    name: str
    region: Literal["whole", "garg", "kb_garg", "nyu", "make3d"] = "whole"
    min_depth: float = 1e-3
    max_depth: float = 80.0
    truth_type: str | None = None  # used if the dataset has it
    resize: Literal["depth", "corners", "inverse", "nearest"] = "depth"
    flip: Literal["depth", "inverse depth"] | None = None  # what is blended with the mirrored image's prediction
    scaling: Literal["ratio of medians", "median of ratios"] | None = None
    log_base: float = math.e  # of rmse_log
    split: str = "test"
    caveat: str = ""

    def with_median_scaling(self) -> "Protocol":
        """This protocol, with each prediction scaled to its truth if it is not already."""
        return dataclasses.replace(self, scaling=self.scaling or "ratio of medians")

    def for_truth(self, *, metric: bool) -> "Protocol":
        """This protocol for one frame. A range in metres means nothing to truth of unknown scale."""
        return self if metric else dataclasses.replace(self, min_depth=0.0, max_depth=math.inf)

    def window(self, size: Size) -> Window:
        """The scored part of a truth map."""
        needed = {"nyu": (480, 640), "make3d": MAKE3D_GRID}.get(self.region, size)
        if size != needed:
            raise InputError(f"the truth is {size[1]}x{size[0]}, but {self.name} needs {needed[1]}x{needed[0]}")
        match self.region:
            case "garg":
                return _garg(*size)
            case "kb_garg":
                return _garg(*KB_SIZE, *(part.start for part in kb_window(size)))
            case "nyu":
                return slice(45, 471), slice(41, 601)
            case "make3d":
                return slice(17, 38), slice(0, size[1])
        return slice(0, size[0]), slice(0, size[1])

    def image_rows(self, height: int) -> slice:
        """The rows of an image that a prediction is made for."""
        first, last = MAKE3D_STRIP if self.region == "make3d" else (0, 1)
        return slice(round(first * height), round(last * height))

    def _resized(self, depth: np.ndarray, size: Size) -> np.ndarray:
        if self.resize == "nearest":  # As OpenCV does it.
            return depth[np.ix_(*(np.arange(new) * old // new for old, new in zip(depth.shape, size, strict=True)))]
        if self.resize == "inverse":
            return _inverse(resize_bilinear(_inverse(depth), size))
        return resize_bilinear(depth, size, align_corners=self.resize == "corners")

    def _blended(self, plain: np.ndarray, mirrored: np.ndarray) -> np.ndarray:
        if self.flip == "inverse depth":
            return _inverse(_ramp_blend(_inverse(plain), _inverse(mirrored)))
        return _ramp_blend(plain, mirrored)

    def aligned(self, prediction: np.ndarray, size: Size, mirrored: np.ndarray | None = None) -> np.ndarray:
        """A prediction of `image_rows`, on the grid of a truth of `size`. `mirrored` is already mirrored back."""
        if self.region == "make3d":
            rows = self.window(size)[0]
            strip = self._resized(prediction, (rows.stop - rows.start, size[1]))
            return np.pad(strip, [(rows.start, size[0] - rows.stop), (0, 0)], mode="edge")
        if mirrored is None:
            return self._resized(prediction, size)
        if self.region != "kb_garg":
            return self._resized(self._blended(prediction, mirrored), size)
        full, window = self._resized(prediction, size).copy(), kb_window(size)
        full[window] = self._blended(full[window], self._resized(mirrored, size)[window])
        return full

    def valid(self, truth: np.ndarray) -> np.ndarray:
        """The pixels that count."""
        inside = np.zeros(truth.shape, bool)
        inside[self.window(truth.shape)] = True
        return inside & (truth > self.min_depth) & (truth < self.max_depth)

    def scale(self, prediction: np.ndarray, truth: np.ndarray) -> float:
        """The factor for a prediction, from its valid pixels."""
        if self.scaling is None:
            return 1.0
        if not np.median(prediction) > 0:
            raise InputError("the prediction's median is not above zero, so it cannot be scaled")
        if self.scaling == "median of ratios":  # Of two middle values PyTorch takes the lower.
            return float(np.quantile(truth * _inverse(prediction), 0.5, method="lower"))
        return float(np.median(truth) / np.median(prediction))

    def statement(self, *, metric: bool = True) -> dict[str, str]:
        """The protocol in words, for frames whose truth is all `metric`, or not."""
        return {
            "crop": _REGIONS[self.region],
            "range": f"{self.min_depth:g} to {self.max_depth:g} m" + ("" if metric else ", if the scale is known"),
            "resize": _RESIZING[self.resize],
            "scaling": f"per image, {self.scaling}" if self.scaling else "none",
            "flip": f"ramp blend of {self.flip}" if self.flip else "none",
            "rmse_log": "natural logarithm" if self.log_base == math.e else f"base {self.log_base:g}",
        } | ({"caveat": self.caveat} if self.caveat else {})


_MAKE3D = Protocol("make3d_c1", "make3d", 0.0, 70.0, "ray_length", "nearest", scaling="ratio of medians", log_base=10)
PROTOCOLS = types.MappingProxyType(
    {
        protocol.name: protocol
        for protocol in (
            Protocol("plain"),
            Protocol("kitti_bts", "garg", truth_type="improved"),
            Protocol("kitti_newcrfs", "kb_garg", truth_type="improved", flip="depth"),
            Protocol("kitti_dro", "garg", 0.2, 80.0, "improved", "corners", "inverse depth", "median of ratios"),
            Protocol("kitti_monodepth2", "garg", truth_type="scanner_x", resize="inverse", scaling="ratio of medians"),
            Protocol("nyu_eigen", "nyu", max_depth=10.0, truth_type="raw", flip="depth"),
            _MAKE3D,
            dataclasses.replace(
                _MAKE3D,
                name="make3d_pmpnet",
                max_depth=80.0,
                scaling=None,
                split="all",
                caveat="PMPNet scores all 534 images, its fine-tuning images included, so this is not a held-out score",
            ),
        )
    }
)


def named(protocol: str | Protocol) -> Protocol:
    """Looks a name up."""
    if isinstance(protocol, Protocol):
        return protocol
    require_choice("the protocol", protocol, PROTOCOLS)
    return PROTOCOLS[protocol]
