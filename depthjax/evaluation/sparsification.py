"""Whether an uncertainty ranks errors: the abs_rel that is left as the most uncertain pixels are removed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

REMOVED = np.arange(20) / 20  # shares of the scored pixels
Curves = dict[str, list[float]]  # abs_rel at each of `REMOVED`, by what ranked the pixels


def _remaining(error: np.ndarray, rank: np.ndarray) -> list[float]:
    """Pixels of equal rank share their mean error, so their order in the image cannot help."""
    _, group, sizes = np.unique(rank, return_inverse=True, return_counts=True)
    kept = (1 - REMOVED) * len(error)
    totals = np.interp(kept, np.r_[0, sizes.cumsum()], np.r_[0, np.bincount(group, error).cumsum()])
    return (totals / kept).tolist()


def curves(error: np.ndarray, uncertainty: np.ndarray) -> Curves:
    """One image's curve, and the oracle's, which removes the largest errors first. Both inputs are `[pixels]`."""
    return {"by_uncertainty": _remaining(error, uncertainty), "by_error": _remaining(error, error)}


def summary(images: Sequence[Curves]) -> dict[str, Any]:
    """The mean curves, the area between them (AUSE), and the area gained over removing at random (AURG)."""
    model, oracle = (np.mean([image[name] for image in images], 0) for name in ("by_uncertainty", "by_error"))
    return {
        "removed": REMOVED.tolist(),
        "by_uncertainty": model.tolist(),
        "by_error": oracle.tolist(),
        "ause": float(np.mean(model - oracle)),
        "aurg": float(np.mean(model[0] - model)),
    }
