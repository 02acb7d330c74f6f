"""Checks on a prepared dataset that expose the usual mistakes: a wrong scale or baseline, or a swapped pair."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from depthjax import pictures
from depthjax.data.examples import Example, load_example
from depthjax.data.frames import Dataset, Split
from depthjax.data.splits import evenly
from depthjax.errors import abridge
from depthjax.resizing import at_width, resize_image, resize_truth
from depthjax.threads import ordered_map

_SAMPLED = 12  # frames of each split
_POINTS = 5000  # of each frame
_TILE_WIDTH = 480
_FACTORS = 2.0 ** np.linspace(-4, 4, 65)
_TOLERANCE = 1.15


def _stereo_errors(example: Example, factors: np.ndarray) -> np.ndarray | None:
    """The mean grey difference between the views, with the truth's disparity multiplied by each factor."""
    if example.view is None or example.depth is None or not example.metric:
        return None
    depth = resize_truth(example.depth, example.image.shape[:2])
    rows, columns = (index[:: len(index) // _POINTS + 1] for index in np.nonzero(depth))
    if not len(rows):
        return None
    left, right = (grey - grey.mean() for grey in (example.image.mean(-1), example.view.image.mean(-1)))
    x = columns - factors[:, None] * example.camera.fx * example.view.pose.baseline / depth[rows, columns]
    # Points that leave the image meet its edge, which fits as badly as any wrong match.
    warped = ndimage.map_coordinates(right, np.broadcast_arrays(rows, x), order=1, mode="nearest")
    return np.abs(warped - left[rows, columns]).mean(1)


def best_disparity_factor(examples: Sequence[Example]) -> float | None:
    """The multiple of the truth's disparity at which the right view fits the left best; 1 if all is well."""
    factors = np.concatenate([_FACTORS, [0], -_FACTORS])
    errors = [error for example in examples if (error := _stereo_errors(example, factors)) is not None]
    return float(factors[np.mean(errors, 0).argmin()]) if errors else None


def _stereo_verdict(factor: float) -> str:
    if factor < 0:
        return "PROBLEM: the views fit best with the opposite disparity, so left and right look swapped"
    if factor == 0:
        return "PROBLEM: the views fit best with no disparity; they may be copies, or the depth scale far off"
    if 1 / _TOLERANCE < factor < _TOLERANCE:
        return "the right view, warped by the depth, fits the left"
    return f"PROBLEM: the views fit best at {factor:.2g} times the disparity; check depth_scale, baseline_m and fx"


def _tile(example: Example, depth_range: pictures.Range) -> np.ndarray:
    size = at_width(example.image.shape, _TILE_WIDTH)
    tile = resize_image(example.image, size)
    if example.depth is not None:
        depth = resize_truth(example.depth, size)
        mixed = (0.45 * tile + 0.55 * pictures.depth_picture(depth, depth_range)).astype(np.uint8)
        tile = np.where(depth[..., None] > 0, mixed, tile)
    return pictures.captioned(tile, example.name)


@dataclasses.dataclass(frozen=True)
class Inspection:
    """What one split holds."""

    lines: list[str]
    contact_sheet: np.ndarray | None  # depth over image


def inspect(dataset: Dataset, split: Split) -> Inspection:
    """Counts over all frames, and measurements on a dozen."""
    lines = [f"{len(split.frames)} of {split.expected} frames. {split.advice if split.missing else ''}".strip()]
    available = {kind: [frame for frame in split.frames if kind in frame.truths] for kind in dataset.truth_types}
    for kind in available:
        if lacking := [frame.name for frame in split.frames if kind not in frame.truths]:
            lines.append(f"{len(lacking)} lack {dataset.truth_types[kind]}: {abridge(lacking, 3)}")
    if split.empty:
        lines.append(f"PROBLEM: {len(split.empty)} depth maps have no measurement: {abridge(split.empty)}")
    kind, frames = max(available.items(), key=lambda item: len(item[1]))
    examples = list(ordered_map(lambda frame: load_example(frame, kind, "right"), evenly(frames, _SAMPLED)))
    depths = np.concatenate([[], *(e.depth[e.depth > 0] for e in examples if e.depth is not None)])
    if not depths.size:
        return Inspection(lines, None)
    near, middle, far = np.percentile(depths, (1, 50, 99))
    unit = "m" if all(example.metric for example in examples) else "(relative)"
    lines.append(f"depth percentiles 1, 50, 99 in {len(examples)} frames: {near:.2f}, {middle:.2f}, {far:.2f} {unit}")
    if (factor := best_disparity_factor(examples)) is not None:
        lines.append(_stereo_verdict(factor))
    tiles = [_tile(example, (near, far)) for example in examples]
    sheet = pictures.tiled(tiles)
    return Inspection(lines, pictures.with_colour_bar(sheet, (near, far), unit))
