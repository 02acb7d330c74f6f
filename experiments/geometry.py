"""Whether V2Depth's simulator has learned geometry, measured on synthetic test scenes."""

import numpy as np

from depthjax.data import load_example, open_dataset
from depthjax.data.readers import synthetic
from depthjax.inference import DepthModel
from depthjax.inference.internals import extras
from depthjax.losses import unit
from depthjax.models.v2depth.model import STRIDE


def _cell_depth(depth: np.ndarray) -> np.ndarray:
    """The harmonic mean over each feature cell, or 0 if any of the cell has no truth."""
    cells = depth.reshape(depth.shape[0] // STRIDE, STRIDE, -1, STRIDE)
    return np.where(cells.min((1, 3)) > 0, 1 / (1 / np.maximum(cells, 1e-9)).mean((1, 3)), 0)


def simulator_geometry(model: DepthModel, source: str) -> dict[str, float]:
    """Over the cells that have truth and whose true match lies in the frame. Scenes must have the training size."""
    settings = synthetic.Settings.parse(source.removeprefix("synthetic:"))
    scenes = []
    for index, frame in enumerate(open_dataset(source).split("test").frames):
        example = load_example(frame, second_view="right")
        found = extras(model, example.image, example.camera, example.view)
        real, simulated, reference = (
            np.asarray(unit(found[f"{k}_features"])) for k in ("second", "simulated", "reference")
        )
        truth = _cell_depth(synthetic.render(settings, "test", index, 0, settings.baseline)[1])
        scenes.append(((simulated * real).sum(-1), (reference * real).sum(-1), found["simulated_depth"], truth))
    simulated, unshifted, implied, truth = map(np.stack, zip(*scenes, strict=True))
    shift = settings.camera.fx * settings.baseline / STRIDE / np.maximum(truth, 1e-9)
    valid = np.arange(truth.shape[-1]) + shift <= truth.shape[-1] - 1
    logs = [np.ma.log(np.ma.array(depth, mask=~valid)) for depth in (implied, truth)]
    # Depth falls with the row in any street. Without each row's mean, only the scene's own structure is left.
    within_rows = [(values - values.mean((0, 2), keepdims=True)).compressed() for values in logs]
    return {
        "median_disparity_cells": float(np.median(shift[valid])),
        "cosine_simulated": float(simulated[valid].mean()),
        "cosine_unshifted": float(unshifted[valid].mean()),
        "implied_depth_abs_rel": float(np.abs(implied[valid] / truth[valid] - 1).mean()),
        "implied_depth_correlation": float(np.corrcoef(*(values.compressed() for values in logs))[0, 1]),
        "implied_depth_correlation_within_rows": float(np.corrcoef(*within_rows)[0, 1]),
    }
