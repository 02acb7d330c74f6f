"""Dividing frames without putting a scene on both sides."""

import collections
import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np

from depthjax.data.frames import Dataset, Frame, Split
from depthjax.errors import InputError

_VALIDATION = ("validation", "val")
# A run keeps its rule. Under 1, a single frame without a scene hides all scenes, and truth plays no part.
HOLD_OUT_RULE = 2


def seeded_rank(name: str) -> bytes:
    """A sort key that shuffles, identically on every machine and in every release."""
    return hashlib.sha256(f"depthjax/0/{name}".encode(errors="replace")).digest()


def _last(frames: Sequence[Frame], count: int) -> set[str]:
    return set(sorted((frame.name for frame in frames), reverse=True)[: max(count, 0)])


def _tenth(frames: Sequence[Frame], rule: int) -> set[str]:
    """The names of whole scenes, in a seeded order, as long as they come closer to a tenth; else of the last tenth."""
    target = len(frames) // 10
    sizes = collections.Counter(frame.scene for frame in frames if frame.scene)
    loose = [frame for frame in frames if not frame.scene]
    scenes, count = set(), 0
    for scene in [] if loose and rule == 1 else sorted(sizes, key=seeded_rank):
        if abs(count + sizes[scene] - target) < abs(count - target):
            scenes.add(scene)
            count += sizes[scene]
    if not scenes and (rule == 1 or len(loose) < target):
        return _last(frames, target)
    return {frame.name for frame in frames if frame.scene in scenes} | _last(loose, target - count)


def hold_out(frames: Sequence[Frame], rule: int = HOLD_OUT_RULE) -> tuple[list[Frame], list[Frame]]:
    """Splits frames into training and about a tenth for validation. Fewer than ten frames all go to training."""
    held, labelled = _tenth(frames, rule), [frame for frame in frames if frame.truths]
    if rule > 1 and not any(frame.name in held for frame in labelled) and (instead := _tenth(labelled, rule)):
        # The frames without truth of a scene that is held out go with it.
        whole = {f.scene for f in labelled if f.scene} - {f.scene for f in labelled if f.name not in instead}
        held = instead | {frame.name for frame in frames if frame.scene in whole}
    return [frame for frame in frames if frame.name not in held], [frame for frame in frames if frame.name in held]


def evenly(frames: Sequence[Frame], count: int) -> list[Frame]:
    """At most `count` frames, spread over all of them."""
    return [frames[i] for i in np.linspace(0, len(frames) - 1, min(count, len(frames))).astype(int)]


def _own_validation(dataset: Dataset) -> Split | None:
    return next((dataset.split(name) for name in _VALIDATION if name in dataset.splits), None)


def training_and_validation(dataset: Dataset, split: str, rule: int) -> tuple[Sequence[Frame], Sequence[Frame]]:
    """The dataset's own validation split if it has one, else a part of its training split."""
    frames = named_split(dataset, split).frames
    return (frames, own.frames) if (own := _own_validation(dataset)) else hold_out(frames, rule)


def _all_splits(dataset: Dataset) -> Split:
    """A name that several splits have becomes `SPLIT/NAME`."""
    splits = {name: listing() for name, listing in dataset.splits.items()}
    uses = collections.Counter(frame.name for split in splits.values() for frame in split.frames)
    frames = [
        dataclasses.replace(frame, name=f"{name}/{frame.name}") if uses[frame.name] > 1 else frame
        for name, split in splits.items()
        for frame in split.frames
    ]
    missing = sum(split.missing for split in splits.values())
    return Split(frames, len(frames) + missing, own_list=any(split.own_list for split in splits.values()))


def named_split(dataset: Dataset, name: str, held_out_of: str | None = "train", rule: int = HOLD_OUT_RULE) -> Split:
    """A split of the dataset, `all` of them, or `validation`, the frames that training on `held_out_of` holds out.

    `NAME:N` is our seeded subset of N frames. What the whole lacks, it lacks too: any of those might have been drawn.
    """
    whole, colon, count = name.partition(":")
    if colon:
        if not count.isdecimal() or int(count) < 1:
            raise InputError(f"the split {name!r} should be NAME or NAME:COUNT")
        split = named_split(dataset, whole, held_out_of, rule)
        drawn = set(sorted((frame.name for frame in split.frames), key=seeded_rank)[: int(count)])
        return dataclasses.replace(
            split, frames=[f for f in split.frames if f.name in drawn], expected=len(drawn) + split.missing
        )
    if name == "all" and name not in dataset.splits and (joined := _all_splits(dataset)).frames:
        return joined
    if name in dataset.splits or name not in _VALIDATION:
        return dataset.split(name)
    if own := _own_validation(dataset):
        return own
    if held_out_of is None:
        raise InputError("the model was trained with data.validation=False, so it held out no validation frames")
    split = named_split(dataset, held_out_of)
    if not (held := hold_out(split.frames, rule)[1]):
        raise InputError(f"{dataset.source}: has fewer than ten training frames, so none is held out for validation")
    return Split(held, len(held), own_list=split.own_list, held_out_of=held_out_of)
