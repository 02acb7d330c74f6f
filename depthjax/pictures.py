"""Depth as colour, for people to look at. Pictures are uint8 RGB `[H, W, 3]`."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

Range = tuple[float, float]


@functools.cache
def _palette(name: str) -> bytes:
    import matplotlib

    return matplotlib.colormaps[name](np.arange(256), bytes=True)[:, :3].tobytes()


def heat(values: np.ndarray, low: float, high: float, palette: str = "inferno") -> np.ndarray:
    """Colours `values` from `low` to `high`."""
    shades = (values - low) * (255 / max(high - low, 1e-12))
    image = Image.fromarray(np.fmin(np.fmax(shades, 0), 255).astype(np.uint8))  # Unlike `clip`, these drop NaN.
    image.putpalette(_palette(palette))
    return np.array(image.convert("RGB"))


def depth_picture(depth: np.ndarray, depth_range: Range) -> np.ndarray:
    """Red for near and blue for far on a log scale, and black without a measurement."""
    near, far = map(math.log, depth_range)  # NumPy's own scalars would turn float32 depth into float64.
    picture = heat(np.log(np.maximum(depth, 1e-6)), near, far, "turbo_r")
    picture[~(depth > 0)] = 0
    return picture


def with_colour_bar(picture: np.ndarray, depth_range: Range, unit: str = "m") -> np.ndarray:
    """Adds the scale of `depth_picture` below."""
    width = picture.shape[1]
    text = max(10, width // 64)
    bar = Image.new("RGB", (width, 2 * text + 2), "white")
    bar.paste(Image.fromarray(depth_picture(np.geomspace(*depth_range, width)[None].repeat(text // 2, 0), depth_range)))
    draw, font = ImageDraw.Draw(bar), ImageFont.load_default(text)
    ticks = 5 if width >= 256 else 2
    for tick, depth in enumerate(np.geomspace(*depth_range, ticks)):
        anchor = "la" if tick == 0 else "ra" if tick == ticks - 1 else "ma"
        draw.text((tick / (ticks - 1) * (width - 1), text // 2 + 2), f"{depth:.3g} {unit}", "black", font, anchor)
    return np.concatenate([picture, np.asarray(bar)])


def captioned(picture: np.ndarray, caption: str) -> np.ndarray:
    """Writes a caption in the top left corner."""
    image = Image.fromarray(picture)
    font = ImageFont.load_default(max(10, image.width // 40))
    ImageDraw.Draw(image).text((3, 1), caption, "white", font, stroke_width=1, stroke_fill="black")
    return np.asarray(image)


def sheet(rows: Sequence[Sequence[np.ndarray]], gap: int = 2) -> np.ndarray:
    """Lays pictures out on a white grid."""
    height, width = (max(picture.shape[axis] for row in rows for picture in row) + gap for axis in (0, 1))
    page = np.full((len(rows) * height - gap, max(map(len, rows)) * width - gap, 3), 255, np.uint8)
    for y, row in enumerate(rows):
        for x, picture in enumerate(row):
            page[y * height :, x * width :][: picture.shape[0], : picture.shape[1]] = picture
    return page


def tiled(tiles: Sequence[np.ndarray]) -> np.ndarray:
    """A `sheet` of three pictures to a row."""
    return sheet([tiles[start : start + 3] for start in range(0, len(tiles), 3)])


def comparison(examples: Sequence[Sequence[np.ndarray]], depth_range: Range, unit: str = "m") -> np.ndarray:
    """A row of image, truth and prediction for each example."""
    rows = [
        [
            captioned(image, "image"),
            captioned(depth_picture(truth, depth_range), "truth"),
            captioned(depth_picture(prediction, depth_range), "prediction"),
        ]
        for image, truth, prediction in examples
    ]
    return with_colour_bar(sheet(rows), depth_range, unit)
