"""A paired comparison of two results on the same frames."""

import collections
import math

import numpy as np

from depthjax.errors import InputError, abridge
from depthjax.evaluation.metrics import NAMES
from depthjax.evaluation.results import FrameScore, Result, bootstrap_interval, metric_table


def _other_truth(a: FrameScore, b: FrameScore) -> bool:
    # The tolerance lets one truth pass in two encodings.
    return bool(a.mean_truth and b.mean_truth and not math.isclose(a.mean_truth, b.mean_truth, rel_tol=1e-3))


def compare(first: Result, second: Result) -> dict[str, dict[str, float]]:
    """For each metric: both means, the mean of second minus first, and its 95% interval (`low`, `high`).

    Pairing removes the frames' own difficulty, so this can tell apart results whose separate intervals overlap.
    """
    ours, theirs = ({"protocol": result.protocol, **result.conditions} for result in (first, second))
    if differing := [f"{key} ({ours[key]} against {theirs.get(key)})" for key in ours if ours[key] != theirs.get(key)]:
        raise InputError(f"the results are not comparable: they differ in {'; '.join(differing)}")
    a, b = (sorted(result.frames, key=lambda frame: frame.name) for result in (first, second))
    names_a, names_b = (collections.Counter(frame.name for frame in frames) for frames in (a, b))
    if unpaired := sorted((names_a - names_b) + (names_b - names_a)):
        raise InputError(f"the results are not on the same frames: only one has {abridge(unpaired)}")
    if other := [one.name for one, two in zip(a, b, strict=True) if _other_truth(one, two)]:
        raise InputError(f"the results are not on the same frames: {abridge(other)} have other truth in each")
    if len(a) < 2:
        raise InputError("a comparison needs at least two frames")
    before, after = metric_table(a), metric_table(b)
    interval, _ = bootstrap_interval(after - before, [frame.scene for frame in a])
    assert interval is not None
    columns = np.stack([before.mean(0), after.mean(0), (after - before).mean(0), *interval], 1).tolist()
    keys = ("first", "second", "difference", "low", "high")
    return {name: dict(zip(keys, row, strict=True)) for name, row in zip(NAMES, columns, strict=True)}


def comparison_text(comparison: dict[str, dict[str, float]]) -> str:
    """`compare`'s result as a table."""
    lines = [f"{'':<10}{'first':>10}{'second':>10}{'change':>10}{'95% from':>10}{'to':>10}"]
    for name, row in comparison.items():
        better = "second" if (row["difference"] > 0) == name.startswith("delta") else "first"
        verdict = "no clear difference" if row["low"] <= 0 <= row["high"] else f"the {better} is better"
        lines.append(f"{name:<10}{''.join(f'{value:>10.4f}' for value in row.values())}  {verdict}")
    return "\n".join(lines)
