"""Dividing frames without putting a scene on both sides."""

import collections
import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np

from depthjax.data.frames import Dataset, Frame, Split
from depthjax.errors import InputError

_VALIDATION = ("validation", "val")
# A run keeps its rule. Under 1, one frame without a scene hides all scenes, any scene is enough, and truth is ignored.
HOLD_OUT_RULE = 2


def seeded_rank(name: str) -> bytes:
    """A sort key that shuffles, identically on every machine and in every release."""
    return hashlib.sha256(f"depthjax/0/{name}".encode(errors="replace")).digest()


def _last(frames: Sequence[Frame], count: int) -> set[str]:
    return set(sorted((frame.name for frame in frames), reverse=True)[: max(count, 0)])


def _scenes(frames: Sequence[Frame]) -> list[set[str]]:
    """Each scene's frames by name, in a seeded order."""
    names = collections.defaultdict(set)
    for frame in frames:
        names[frame.scene].add(frame.name)
    return [names[scene] for scene in sorted(names, key=seeded_rank) if scene]


def _tenth(frames: Sequence[Frame], rule: int) -> set[str]:
    """Whole scenes, as long as they come closer to a tenth, and then frames without one; else the last tenth."""
    target, loose = len(frames) // 10, [frame for frame in frames if not frame.scene]
    held: set[str] = set()
    for scene in [] if loose and rule == 1 else _scenes(frames):
        if abs(len(held) + len(scene) - target) < abs(len(held) - target):
            held |= scene
    if rule == 1:
        return held or _last(frames, target)
    held |= _last(loose, target - len(held))
    return held if 4 * len(held) >= target else _last(frames, target)


def _tenth_of_truth(frames: Sequence[Frame]) -> set[str]:
    """About a tenth of the frames with truth: in whole scenes if those cost little, and else the last ones."""
    labelled = [frame for frame in frames if frame.truths]
    names, target = {frame.name for frame in labelled}, max(len(labelled) // 10, 1)
    held: set[str] = set()
    count = 0
    for scene in _scenes(frames):
        more = count + len(scene & names)
        if count < min(target, more) and more <= len(labelled) // 2 and len(held) + len(scene) <= len(frames) // 5:
            held, count = held | scene, more
    return held or _last(labelled, target)


def hold_out(frames: Sequence[Frame], rule: int = HOLD_OUT_RULE) -> tuple[list[Frame], list[Frame]]:
    """Splits frames into training and about a tenth for validation. Fewer than ten frames all go to training."""
    held, labelled = _tenth(frames, rule), {frame.name for frame in frames if frame.truths}
    if rule > 1 and held and labelled and not 0 < len(held & labelled) <= len(labelled) // 2:
        held = _tenth_of_truth(frames) if len(labelled) > 1 else held - labelled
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
        cause = "fewer than ten training frames" if len(split.frames) < 10 else "truth for only one training frame"
        raise InputError(f"{dataset.source}: has {cause}, so none is held out for validation")
    return Split(held, len(held), own_list=split.own_list, held_out_of=held_out_of)
