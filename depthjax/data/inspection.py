"""Checks on a prepared dataset that expose the usual mistakes: a wrong scale or baseline, or a swapped pair."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from depthjax import images, pictures
from depthjax.data.examples import Example, load_example
from depthjax.data.frames import Dataset, Frame, Split
from depthjax.data.splits import evenly
from depthjax.errors import abridge
from depthjax.resizing import at_width, resize_image, resize_truth
from depthjax.threads import ordered_map

_SAMPLED = 12  # frames of each split
_POINTS = 5000  # of each frame
_TILE_WIDTH = 480
_MATCHED_WIDTH, _PATCH = 256, 7  # pixels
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


def _matches_by_direction(example: Example) -> np.ndarray:
    """How many patches match clearly better farther left in the right view, as they should, and farther right."""
    assert example.view is not None
    size = at_width(example.image.shape, _MATCHED_WIDTH)
    greys = (resize_image(image, size).mean(-1, dtype=np.float32) for image in (example.image, example.view.image))
    left, right = (grey - grey.mean() for grey in greys)

    def best(shifts: range) -> np.ndarray:
        return np.min([ndimage.uniform_filter(np.abs(left - np.roll(right, s, 1)), _PATCH) for s in shifts], 0)

    proper, opposite = (best(range(0, sign * _MATCHED_WIDTH // 8, sign)) for sign in (1, -1))
    return np.array([np.sum(2 * proper < opposite), np.sum(2 * opposite < proper)])


def stereo_order_problem(frames: Sequence[Frame]) -> str | None:
    """What is wrong with the frames' right views, as far as the images alone can show."""
    if not (sample := evenly([frame for frame in frames if "right" in frame.views], _SAMPLED)):
        return None
    proper, opposite = sum(
        ordered_map(lambda f: _matches_by_direction(load_example(f, None, "right")), sample), np.zeros(2)
    )
    if opposite > 2 * proper:
        return _stereo_verdict(-1)
    return None if proper else "PROBLEM: the views show no disparity; they may be copies"


def _tile(example: Example, depth_range: pictures.Range | None) -> np.ndarray:
    size = at_width(example.image.shape, _TILE_WIDTH)
    tile = resize_image(example.image, size)
    if example.depth is not None and depth_range:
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
    lines += ["Its list has other frames than the published one."] if split.own_list else []
    available = {kind: [frame for frame in split.frames if kind in frame.truths] for kind in dataset.truth_types}
    for kind in available:
        if lacking := [frame.name for frame in split.frames if kind not in frame.truths]:
            lines.append(f"{len(lacking)} lack {dataset.truth_types[kind]}: {abridge(lacking, 3)}")
    if split.empty:
        lines.append(f"PROBLEM: {len(split.empty)} depth maps have no measurement: {abridge(split.empty)}")
    if stereo := sum("right" in frame.views for frame in split.frames):
        lines.append(f"{stereo} have a right view")
    kind, frames = max(available.items(), key=lambda item: len(item[1]))
    sample = evenly(frames or split.frames, _SAMPLED)
    examples = list(ordered_map(lambda frame: load_example(frame, kind, "right"), sample))
    if not examples:
        return Inspection(lines, None)
    depths = np.concatenate([[], *(e.depth[e.depth > 0] for e in examples if e.depth is not None)])
    span, unit = None, images.depth_unit(metric=all(example.metric for example in examples))
    if depths.size:
        near, middle, far = np.percentile(depths, (1, 50, 99))
        lines.append(f"depth percentiles 1, 50, 99 in {len(sample)} frames: {near:.2f}, {middle:.2f}, {far:.2f} {unit}")
        span = near, far
    if (factor := best_disparity_factor(examples)) is not None:
        lines.append(_stereo_verdict(factor))
    elif stereo:
        lines.append(
            stereo_order_problem(split.frames) or "left and right are in order; without metres, no more is checked"
        )
    sheet = pictures.tiled([_tile(example, span) for example in examples])
    return Inspection(lines, pictures.with_colour_bar(sheet, span, unit) if span else sheet)
