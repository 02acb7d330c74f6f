"""Dividing frames without putting a scene on both sides."""

import collections
import hashlib
from collections.abc import Sequence

from depthjax.data.frames import Dataset, Frame, Split
from depthjax.errors import InputError

OWN_VALIDATION = ("validation", "val")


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


def training_and_validation(dataset: Dataset) -> tuple[Sequence[Frame], Sequence[Frame]]:
    """The dataset's own validation split if it has one, else a part of its training split."""
    frames = dataset.split("train").frames
    own = next((name for name in OWN_VALIDATION if name in dataset.splits), None)
    return (frames, dataset.split(own).frames) if own else hold_out(frames)


def named_split(dataset: Dataset, name: str) -> Split:
    """A split of the dataset, or `validation`: the frames that training holds out."""
    if name in dataset.splits or name not in OWN_VALIDATION:
        return dataset.split(name)
    frames = training_and_validation(dataset)[1]
    if not frames:
        raise InputError(f"{dataset.source}: has fewer than ten training frames, so none is held out for validation")
    return Split(frames, len(frames))
