"""Scores over a dataset, with all that is needed to compare them. Every image has equal weight."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from depthjax import files
from depthjax.errors import InputError, abridge
from depthjax.evaluation import breakdown, metrics, sparsification
from depthjax.evaluation.sparsification import Curves

FORMAT_VERSION = 1
_RESAMPLES = 2000


@dataclasses.dataclass(frozen=True)
class FrameScore:
    """One image's scores."""

    name: str
    scene: str
    metrics: dict[str, float]
    parts: dict[str, float]  # abs_rel by distance and near edges
    sparsification: Curves | None = None  # if the model has an uncertainty
    mean_truth: float | None = None  # of the scored pixels; it tells frames that share a name apart


def bootstrap_interval(values: np.ndarray, scenes: Sequence[str]) -> tuple[np.ndarray | None, str]:
    """The 95% percentile interval `[2, M]` of the mean of `values` `[N, M]`, and what was resampled.

    Frames of one video are not independent, so whole scenes are resampled if there are at least five.
    """
    unit = "scenes" if "" not in scenes and len(set(scenes)) >= 5 else "images"
    if len(values) < 2:
        return None, unit
    group = np.unique(scenes, return_inverse=True)[1] if unit == "scenes" else np.arange(len(values))
    counts = np.bincount(group)
    sums = np.stack([np.bincount(group, column) for column in values.T], 1)
    rng = np.random.default_rng(0)
    draws = (np.bincount(rng.integers(len(counts), size=len(counts)), minlength=len(counts)) for _ in range(_RESAMPLES))
    return np.quantile([draw @ sums / (draw @ counts) for draw in draws], (0.025, 0.975), axis=0), unit


def metric_table(frames: Sequence[FrameScore]) -> np.ndarray:
    """A row per frame, and a column per metric."""
    return np.array([[frame.metrics[name] for name in metrics.NAMES] for frame in frames])


def _by_metric(interval: np.ndarray | None) -> dict[str, list[float]] | None:
    return None if interval is None else dict(zip(metrics.NAMES, interval.T.tolist(), strict=True))


def _columns(rows: Mapping[str, Sequence[float]]) -> list[str]:
    lines = [" " * 12 + "".join(f"{name:>10}" for name in metrics.NAMES)]
    return lines + [f"{label:<12}" + "".join(f"{value:>10.4f}" for value in row) for label, row in rows.items()]


@dataclasses.dataclass(frozen=True)
class Result:
    """The outcome of an evaluation."""

    protocol: str
    conditions: dict[str, str]  # truth, crop, range, resize, scaling and flip, in words
    data: str
    frames: Sequence[FrameScore]
    without_truth: Sequence[str] = ()
    missing: int = 0  # frames of the split that are not on disk

    @property
    def metrics(self) -> dict[str, float]:
        """The mean of each metric; empty if no frame had truth."""
        return dict(zip(metrics.NAMES, metric_table(self.frames).mean(0).tolist(), strict=True)) if self.frames else {}

    @functools.cached_property
    def _interval(self) -> tuple[np.ndarray | None, str]:
        return bootstrap_interval(metric_table(self.frames), [frame.scene for frame in self.frames])

    def parts(self, names: Sequence[str]) -> dict[str, dict[str, float]]:
        """The mean abs_rel in each named part, over the images that have it."""
        found = {name: [frame.parts[name] for frame in self.frames if name in frame.parts] for name in names}
        return {name: {"abs_rel": float(np.mean(v)), "num_images": len(v)} for name, v in found.items() if v}

    @property
    def sparsification(self) -> dict[str, Any] | None:
        """How well the model's uncertainty ranks its errors, if it has one."""
        curves = [frame.sparsification for frame in self.frames if frame.sparsification]
        return sparsification.summary(curves) if curves else None

    def to_json(self) -> dict[str, Any]:
        """The stored form."""
        interval, unit = self._interval
        return {
            "format_version": FORMAT_VERSION,
            "metrics": dict.fromkeys(metrics.NAMES) | self.metrics,
            "num_images": len(self.frames),
            "protocol": self.protocol,
            "conditions": self.conditions,
            "data": self.data,
            "num_missing": self.missing,
            "without_truth": list(self.without_truth),
            "interval_95": _by_metric(interval),
            "resampled": unit,
            "by_distance": self.parts(list(breakdown.BANDS)),
            "edges": self.parts(breakdown.EDGES),
            "sparsification": self.sparsification,
            "frames": [dataclasses.asdict(frame) for frame in self.frames],
        }

    @classmethod
    def read(cls, path: files.PathLike) -> "Result":
        """Reads the stored form."""
        stored = files.read_json(files.location(path))
        try:
            files.require_version(path, stored["format_version"], FORMAT_VERSION)
            frames = [FrameScore(**frame) for frame in stored["frames"]]
            return cls(
                stored["protocol"],
                stored["conditions"],
                stored["data"],
                frames,
                stored["without_truth"],
                stored["num_missing"],
            )
        except (KeyError, TypeError) as error:
            raise InputError(f"{path}: is not a result of depthjax eval --json ({error!r})") from error

    def facts(self) -> dict[str, str]:
        """What was scored and how, in words."""
        count = f"{len(self.frames)} scored"
        if self.without_truth:
            count += f"; {len(self.without_truth)} without truth ({abridge(self.without_truth)}) in the crop and range"
        if self.missing:
            count += f"; {self.missing} of the split are missing, so this is not comparable with published scores"
        return {"protocol": self.protocol, "data": self.data, "frames": count, **self.conditions}

    def __str__(self) -> str:
        lines = [f"{key:<10}{value}" for key, value in self.facts().items()]
        if not self.frames:
            return "\n".join([*lines, "No frame has this truth within this crop and range, so there are no scores."])
        interval, unit = self._interval
        rows: dict[str, Any] = {"mean": list(self.metrics.values())}
        if interval is not None:
            rows |= {"95% from": interval[0], "95% to": interval[1]}
        lines += ["", *_columns(rows), ""]
        if interval is not None:
            lines.append(f"The interval resamples {unit}.")
        for names in (list(breakdown.BANDS), breakdown.EDGES):
            if parts := self.parts(names):
                lines.append("abs_rel " + ", ".join(f"{name}: {part['abs_rel']:.3f}" for name, part in parts.items()))
        if curve := self.sparsification:
            left = zip(curve["removed"][2:11:4], curve["by_uncertainty"][2:11:4], strict=True)
            lines.append("abs_rel without the most uncertain " + ", ".join(f"{s:.0%}: {e:.3f}" for s, e in left))
        return "\n".join(lines).rstrip()
