"""Resizing on the host. Sizes are (height, width), and pixel centres lie on integers."""

import numpy as np
from PIL import Image

Size = tuple[int, int]


def at_width(shape: tuple[int, ...], width: int) -> Size:
    """The size with this width and the aspect ratio of `shape`."""
    return max(round(width * shape[0] / shape[1]), 1), width


def resize_image(image: np.ndarray, size: Size, *, rounded: bool = True) -> np.ndarray:
    """Resizes uint8 RGB bilinearly, with antialiasing. Unless `rounded`, the result is float32."""
    if image.shape[:2] == size:
        return image if rounded else image.astype(np.float32)
    whole = Image.fromarray(image)
    layers = [whole] if rounded else [band.convert("F") for band in whole.split()]
    resized = [np.asarray(layer.resize(size[::-1], Image.Resampling.BILINEAR)) for layer in layers]
    return resized[0] if rounded else np.stack(resized, -1)


def _centres(source: int, target: int) -> np.ndarray:
    """Where each target pixel's centre lies in the source."""
    return (np.arange(target) + 0.5) * source / target - 0.5


def resize_bilinear(values: np.ndarray, size: Size, *, align_corners: bool = False) -> np.ndarray:
    """Interpolates a dense map between its four nearest values, with no antialiasing, as OpenCV and PyTorch do."""
    for axis in (1, 0):
        source, target = values.shape[axis], size[axis]
        if source == target:
            continue
        position = np.linspace(0, source - 1, target) if align_corners else _centres(source, target).clip(0, source - 1)
        low = position.astype(int)
        share = np.expand_dims((position - low).astype(values.dtype), 1 - axis)
        first = values.take(low, axis)
        values = first + (values.take(np.minimum(low + 1, source - 1), axis) - first) * share
    return values


def resize_truth(depth: np.ndarray, size: Size) -> np.ndarray:
    """Gives each pixel the measurement nearest to its centre, or 0 if it covers none.

    Interpolating would invent depths between surfaces and blend in the zeros, and plain nearest-neighbour
    would drop most points of a sparse scan.
    """
    if depth.shape == size:
        return depth
    centres = [_centres(source, target) for source, target in zip(depth.shape, size, strict=True)]
    resized = depth[np.ix_(*(np.floor(centre + 0.5).astype(int) for centre in centres))]
    to_row, to_column = (
        ((np.arange(source) + 0.5) * target / source).astype(int)
        for source, target in zip(depth.shape, size, strict=True)
    )
    rows, columns = np.nonzero((depth > 0) & (resized == 0)[to_row][:, to_column])
    distance = (rows - centres[0][to_row[rows]]) ** 2 + (columns - centres[1][to_column[columns]]) ** 2
    order = np.argsort(distance, kind="stable")
    rows, columns = rows[order], columns[order]
    holes, nearest = np.unique(to_row[rows] * size[1] + to_column[columns], return_index=True)
    resized.flat[holes] = depth[rows[nearest], columns[nearest]]
    return resized
