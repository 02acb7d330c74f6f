"""Pictures of what the built-in models do inside. Each is drawn if the model's extras have what it needs."""

from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from PIL import Image, ImageDraw

from depthjax import pictures
from depthjax.errors import InputError
from depthjax.inference.model import DepthModel
from depthjax.inference.serving import apply
from depthjax.models import registry
from depthjax.models.caching import per_module
from depthjax.ops import Camera
from depthjax.ops.attention import attention_weights
from depthjax.resizing import at_width, resize_image
from depthjax.views import View

_WIDTH = 480


@per_module
def _compiled(module: nn.Module) -> Callable[..., Any]:
    return jax.jit(lambda *arguments: apply(module, *arguments).extras)


def extras(model: DepthModel, image: np.ndarray, camera: Camera, view: View | None = None) -> dict[str, Any]:
    """A model's named internals for one uint8 image, as float32 arrays without the batch axis."""
    found = _compiled(model.module)(model.variables, *model.network_inputs(image, camera, view)[0])
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float32)[0], found)


def _principal_colours(features: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The first three principal components as RGB, in one basis, so that equal colours mean similar features."""
    stacked = np.stack(list(features.values()))
    stacked /= np.linalg.norm(stacked, axis=-1, keepdims=True) + 1e-6
    stacked -= stacked.mean((0, 1, 2))
    flat = stacked.reshape(-1, stacked.shape[-1])
    colours = stacked @ np.linalg.eigh(flat.T @ flat)[1][:, -3:]
    return dict(zip(features, (128 + 64 * colours / (colours.std() + 1e-9)).clip(0, 255).astype(np.uint8), strict=True))


def _field_colours(field: np.ndarray, longest: float) -> np.ndarray:
    """Hue for direction and saturation for length, as optical flow is drawn."""
    hue = np.arctan2(field[..., 1], field[..., 0]) / (2 * np.pi) % 1
    hsv = np.stack([hue, np.linalg.norm(field, axis=-1) / longest, np.ones_like(hue)], -1)
    return np.asarray(Image.frombytes("HSV", hue.shape[::-1], (255 * hsv).astype(np.uint8).tobytes()).convert("RGB"))


def _dotted(picture: np.ndarray, points: np.ndarray, grid: tuple[int, ...], colour: str, radius: float) -> np.ndarray:
    """Marks `points` (x, y) of a feature `grid` on a picture."""
    image = Image.fromarray(picture)
    draw = ImageDraw.Draw(image)
    for x, y in (points.reshape(-1, 2) + 0.5) / grid[::-1] * image.size - 0.5:
        draw.circle((x, y), radius, colour)
    return np.asarray(image)


def _panels(
    found: dict[str, Any], photo: np.ndarray, place: np.ndarray, depth_range: pictures.Range
) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    """Each picture's name and captioned panels. `place` is the chosen pixel as shares of the width and height."""
    views = {
        "reference": "reference_features",
        "simulated": "simulated_features",
        "real second view": "second_features",
    }
    if len(features := {caption: found[key] for caption, key in views.items() if key in found}) > 1:
        yield "features", _principal_colours(features)
    if "simulated_depth" in found:
        yield "simulated_depth", {"virtual view": pictures.depth_picture(found["simulated_depth"], depth_range)}
    if "cost_maps" in found:
        costs = found["cost_maps"]
        yield "cost_maps", {f"cost {i + 1}": pictures.heat(cost, 0, costs.max()) for i, cost in enumerate(costs)}
    if "iteration_depths" in found:
        depths = enumerate(found["iteration_depths"])
        yield "iterations", {f"iteration {i}": pictures.depth_picture(depth, depth_range) for i, depth in depths}
    if "attention" in found:
        grid = found["reference_features"].shape[:2]
        cell = (place * grid[::-1]).astype(int)
        query, key = found["attention"]["query"][None, cell[1], cell[0]], found["attention"]["key"]
        weights = np.asarray(attention_weights(query, key.reshape(-1, key.shape[-1]))).reshape(key.shape[:2])
        panels = {"chosen pixel": _dotted(photo, cell, grid, "red", 4)}
        yield "attention", panels | {"its attention": pictures.heat(weights, 0, weights.max())}
    if "movements" in found:
        longest = max(np.linalg.norm(field, axis=-1).max() for field in found["movements"].values()) + 1e-9
        fields = found["movements"].items()
        yield "movements", {f"{name}, up to {longest:.2g} cells": _field_colours(f, longest) for name, f in fields}
    if "window_points" in found:
        points = found["window_points"]
        every, grid = max(4, points.shape[1] // 12), points.shape[:2]
        cells = np.moveaxis(np.indices(grid)[::-1], 0, -1)[2::every, 2::every]
        marked = _dotted(photo, points[2::every, 2::every], grid, "yellow", 1.5)
        yield "window", {"support windows": _dotted(marked, cells, grid, "red", 1.5)}


def internal_pictures(
    model: DepthModel,
    image: np.ndarray,
    camera: Camera | None = None,
    view: View | None = None,
    *,
    pixel: tuple[int, int] | None = None,
) -> dict[str, np.ndarray]:
    """uint8 pictures by name.

    Args:
      model: a loaded V2Depth or PMPNet, or a subclass. Any other has no pictures.
      image: uint8 `[H, W, 3]`.
      camera: by default one with the training field of view.
      view: the real second view, to show beside the simulated one.
      pixel: the (column, row) whose attention is shown; by default the centre.
    """
    height, width = image.shape[:2]
    camera = camera or Camera.centred(model.focal((height, width), None, None).pixels, height, width)
    x, y = pixel or (width // 2, height // 2)
    if not (0 <= x < width and 0 <= y < height):
        raise InputError(f"the pixel {pixel} is outside the {width}x{height} image")
    if not isinstance(model.module, tuple(registry.BUILT_IN.values())):
        return {}  # Another model's extras mean what its author likes, whatever they are called.
    placed = model.description.framing.for_prediction((height, width), camera)
    place = (
        (np.array([x / width, y / height]) + 0.5 / np.array([width, height])) * placed.size[::-1] + placed.corner[::-1]
    ) / placed.canvas[::-1]
    size = at_width(placed.canvas, _WIDTH)
    photo, drawn = resize_image(placed.image(image), size), {}
    for name, panels in _panels(extras(model, image, camera, view), photo, place, model.description.depth_range):
        enlarged = (
            np.asarray(Image.fromarray(p).resize(size[::-1], Image.Resampling.NEAREST)) for p in panels.values()
        )
        tiles = list(map(pictures.captioned, enlarged, panels))
        drawn[name] = pictures.tiled(tiles)
    return drawn
