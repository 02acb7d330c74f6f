"""Telling whether a dataset still holds out the frames that a run held out of it. A run keeps no name for that."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from depthjax import colour
from depthjax.data.examples import load_image
from depthjax.data.frames import Dataset, Frame, Split
from depthjax.data.split_lists import fingerprint
from depthjax.data.splits import seeded_rank
from depthjax.errors import InputError
from depthjax.threads import ordered_map

SAME_MEAN = 1e-3  # Relative, and far above what another machine's rounding or JPEG decoder changes.
_OPEN = ("folder", "synthetic")  # Other datasets hold the same scenes wherever they lie.
_MARKED = 16  # frames, enough to recognise data of which most has gone
Division = dict[str, Any]


def _by_hash(frames: Iterable[Frame]) -> dict[str, Frame]:
    return {seeded_rank(frame.name)[:8].hex(): frame for frame in frames}


def _brightness(frames: dict[str, Frame], keys: Sequence[str]) -> dict[str, float]:
    load = colour.as_stored()(load_image)
    return dict(zip(keys, ordered_map(lambda key: float(load(frames[key]).mean()), keys), strict=True))


def division(dataset: Dataset, training: Sequence[Frame], validation: Sequence[Frame]) -> Division:
    """Hashes of the dataset's and the validation frames' names, and the brightness of a few training frames."""
    frames = _by_hash(training if dataset.name in _OPEN else ())
    return {
        "dataset": fingerprint([dataset.name]),
        "validation": fingerprint(frame.name for frame in validation),
        "brightness": _brightness(frames, sorted(frames)[:_MARKED]),
    }


def _is_of(stored: Division, dataset: Dataset, frames: dict[str, Frame]) -> bool:
    """Two recordings often number their frames alike, so names alone cannot tell."""
    if stored["dataset"] != fingerprint([dataset.name]):
        return False
    found = _brightness(frames, [key for key in stored["brightness"] if key in frames])
    same = sum(math.isclose(value, stored["brightness"][key], rel_tol=SAME_MEAN) for key, value in found.items())
    return dataset.name not in _OPEN or 2 * same > len(found)


def require_same_division(divisions: Sequence[Division], dataset: Dataset, held: Split) -> None:
    """Refuses frames held out of data that has changed since a run divided it, as the run may have trained on them."""
    frames = _by_hash(dataset.split(held.held_out_of.partition(":")[0]).frames)
    now = fingerprint(frame.name for frame in held.frames)
    # The names are compared first, so that a run's one source is not decoded while it is unchanged.
    changed = any(stored["validation"] != now and _is_of(stored, dataset, frames) for stored in divisions)
    if changed and not any(stored["validation"] == now and _is_of(stored, dataset, frames) for stored in divisions):
        raise InputError(
            f"{dataset.source}: has changed since the model trained on it, so that it now holds out other frames, "
            "which the model may have seen. Score another split, or the data as it was."
        )
