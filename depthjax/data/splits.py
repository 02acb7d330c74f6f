"""Dividing frames without putting a scene on both sides."""

import collections
import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np

from depthjax.data.frames import Dataset, Frame, Split
from depthjax.errors import InputError

_VALIDATION = ("validation", "val")


def seeded_rank(name: str) -> bytes:
    """A sort key that shuffles, identically on every machine and in every release."""
    return hashlib.sha256(f"depthjax/0/{name}".encode(errors="replace")).digest()


def hold_out(frames: Sequence[Frame]) -> tuple[list[Frame], list[Frame]]:
    """Splits frames into training and about a tenth for validation.

    Validation takes whole scenes, in a seeded order, as long as they bring it closer to a tenth. If no scene does, or
    some frame has none, it takes the last tenth in name order. Fewer than ten frames all go to training.
    """
    target = len(frames) // 10
    sizes = collections.Counter(frame.scene for frame in frames)
    scenes, count = set(), 0
    for scene in sorted(sizes, key=seeded_rank) if "" not in sizes else []:
        if abs(count + sizes[scene] - target) < abs(count - target):
            scenes.add(scene)
            count += sizes[scene]
    if scenes:
        held = {frame.name for frame in frames if frame.scene in scenes}
    else:
        held = set(sorted(frame.name for frame in frames)[len(frames) - target :])
    return [frame for frame in frames if frame.name not in held], [frame for frame in frames if frame.name in held]


def evenly(frames: Sequence[Frame], count: int) -> list[Frame]:
    """At most `count` frames, spread over all of them."""
    return [frames[i] for i in np.linspace(0, len(frames) - 1, min(count, len(frames))).astype(int)]


def _own_validation(dataset: Dataset) -> Split | None:
    return next((dataset.split(name) for name in _VALIDATION if name in dataset.splits), None)


def training_and_validation(dataset: Dataset, split: str = "train") -> tuple[Sequence[Frame], Sequence[Frame]]:
    """The dataset's own validation split if it has one, else a part of its training split."""
    frames = named_split(dataset, split).frames
    return (frames, own.frames) if (own := _own_validation(dataset)) else hold_out(frames)


def named_split(dataset: Dataset, name: str, held_out_of: str | None = "train") -> Split:
    """A split of the dataset, `all` of them, or `validation`, the frames that training on `held_out_of` holds out.

    `NAME:N` is our seeded subset of N frames. What the whole lacks, it lacks too: any of those might have been drawn.
    """
    whole, colon, count = name.partition(":")
    if colon:
        if not count.isdecimal() or int(count) < 1:
            raise InputError(f"the split {name!r} should be NAME or NAME:COUNT")
        split = named_split(dataset, whole, held_out_of)
        drawn = set(sorted((frame.name for frame in split.frames), key=seeded_rank)[: int(count)])
        return dataclasses.replace(
            split, frames=[f for f in split.frames if f.name in drawn], expected=len(drawn) + split.missing
        )
    if name == "all" and name not in dataset.splits:
        splits = [listing() for listing in dataset.splits.values()]
        if frames := [frame for split in splits for frame in split.frames]:
            expected = sum(len(split.frames) + split.missing for split in splits)
            return Split(frames, expected, own_list=any(split.own_list for split in splits))
    if name in dataset.splits or name not in _VALIDATION:
        return dataset.split(name)
    if own := _own_validation(dataset):
        return own
    if held_out_of is None:
        raise InputError("the model was trained with data.validation=False, so it held out no validation frames")
    split = named_split(dataset, held_out_of)
    if not (held := hold_out(split.frames)[1]):
        raise InputError(f"{dataset.source}: has fewer than ten training frames, so none is held out for validation")
    return Split(held, len(held), own_list=split.own_list, held_out_of=held_out_of)
