"""The standard depth metrics of one image. Inputs are flat float64 arrays of its valid pixels, in metres."""

import numpy as np

NAMES = ("abs_rel", "sq_rel", "rmse", "rmse_log", "log10", "silog", "delta1", "delta2", "delta3")


def depth_metrics(prediction: np.ndarray, truth: np.ndarray, *, log_base: float = np.e) -> dict[str, float]:
    """All of `NAMES`. `log_base` applies to `rmse_log` alone."""
    error, log_error = prediction - truth, np.log(prediction / truth)
    ratio = np.maximum(prediction / truth, truth / prediction)
    values = (
        np.mean(np.abs(error) / truth),
        np.mean(error**2 / truth),
        np.sqrt(np.mean(error**2)),
        np.sqrt(np.mean(log_error**2)) / np.log(log_base),
        np.mean(np.abs(log_error)) / np.log(10),
        100 * np.std(log_error),
        *(np.mean(ratio < 1.25**k) for k in (1, 2, 3)),
    )
    return dict(zip(NAMES, map(float, values), strict=True))
