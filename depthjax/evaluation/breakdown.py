"""Where in an image the error lies: by distance, and near depth edges."""

import itertools

import numpy as np
from scipy import ndimage

_BAND_EDGES_M = (0, 2, 5, 10, 20, 40, 80)
BANDS = {f"{near}-{far} m": (near, far) for near, far in itertools.pairwise(_BAND_EDGES_M)}
EDGES = ("near edges", "away from edges")
_EDGE_STEP = 0.1  # A relative jump in inverse depth.
_EDGE_REACH_PX = 2
_DENSE_SHARE = 0.9


def near_edges(truth: np.ndarray) -> np.ndarray | None:
    """The pixels within two of a jump in the truth, or None if it is too sparse to show jumps.

    Inverse depth is linear across a plane, so its second difference finds jumps and ignores steep ground.
    """
    known = truth > 0
    surrounded = ndimage.binary_erosion(known, border_value=1)
    if surrounded.sum() < _DENSE_SHARE * known.sum():
        return None
    inverse = 1 / np.where(known, truth, 1)
    bend = np.maximum(
        *(np.abs(np.diff(inverse, 2, axis)[np.s_[:, 1:-1] if axis == 0 else np.s_[1:-1]]) for axis in (0, 1))
    )
    jumps = np.zeros_like(known)
    jumps[1:-1, 1:-1] = surrounded[1:-1, 1:-1] & (bend > _EDGE_STEP * inverse[1:-1, 1:-1])
    return ndimage.maximum_filter(jumps, 2 * _EDGE_REACH_PX + 1)


def abs_rel_by_part(prediction: np.ndarray, truth: np.ndarray, valid: np.ndarray, *, metric: bool) -> dict[str, float]:
    """abs_rel in each of `BANDS` and `EDGES` that has a valid pixel. `prediction` holds the valid pixels only."""
    values = truth[valid]
    error = np.abs(prediction - values) / values
    parts = {name: (values >= near) & (values < far) for name, (near, far) in BANDS.items() if metric}
    if (edges := near_edges(truth)) is not None:
        parts |= dict(zip(EDGES, (edges[valid], ~edges[valid]), strict=True))
    return {name: float(error[mask].mean()) for name, mask in parts.items() if mask.any()}
