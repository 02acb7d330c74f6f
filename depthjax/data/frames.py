"""What a reader returns: a list of frames that knows where everything is, and has decoded nothing."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from depthjax import images
from depthjax.errors import InputError
from depthjax.ops import Camera, Pose

DEPTH = "depth"  # The name of the truth in a dataset that has only one kind.


@dataclasses.dataclass(frozen=True)
class Asset:
    """An array that is decoded on demand."""

    origin: Path | str  # for messages; a `Path` is a file that it is read from
    load: Callable[[], np.ndarray]
    is_image_file: bool = False  # the file's bytes are the image, so they can be stored as they are

    @classmethod
    def image(cls, path: Path) -> "Asset":
        """An image file."""
        return cls(path, functools.partial(images.read_image, path), is_image_file=True)

    @classmethod
    def depth(cls, path: Path, scale: float | None, bits: tuple[int, ...] = (16,)) -> "Asset":
        """A depth file with `scale` values to the metre."""
        return cls(path, functools.partial(images.read_depth, path, scale, bits=bits))


@dataclasses.dataclass(frozen=True)
class ViewAsset:
    """A second view. `pose` is None if it is unknown."""

    image: Asset
    pose: Pose | None

    @classmethod
    def stereo(cls, image: Asset, baseline: float) -> "ViewAsset":
        """The rectified view from `baseline` metres to the right."""
        return cls(image, Pose(np.eye(3, dtype=np.float32), np.array([-baseline, 0, 0], np.float32)))


@dataclasses.dataclass(frozen=True)
class Frame:
    """One image and what is known about it."""

    name: str
    scene: str  # frames of one scene never straddle training and validation; empty if unknown
    camera: Camera  # floats, in pixels of the upright image
    image: Asset
    truths: Mapping[str, Asset]  # by truth type; one that the frame lacks is left out
    views: Mapping[str, ViewAsset] = dataclasses.field(default_factory=dict)  # "right", "next"
    metric: bool = True  # false if the truth has an unknown scale
    size: tuple[int, int] | None = None  # the height and width that the camera is for, if the dataset says
    truth_sizes: tuple[float, ...] = (1,)  # multiples of the image's size; empty if the reader checks the shape

    def assets(self) -> list[Asset]:
        """Everything that can be decoded."""
        return [self.image, *self.truths.values(), *(view.image for view in self.views.values())]


@dataclasses.dataclass(frozen=True)
class Split:
    """The frames found, against those that the dataset should have."""

    frames: Sequence[Frame]
    expected: int
    advice: str = ""  # which download supplies the frames that are missing
    empty: Sequence[str] = ()  # frames whose truth has no measurement; known only once prepared
    own_list: bool = False  # it lists other frames than the published split of its name
    held_out_of: str = ""  # the split that these frames were set aside from, for validation

    @property
    def missing(self) -> int:
        """How many frames are not on disk."""
        return max(self.expected - len(self.frames), 0)


def lazy_splits(split: Callable[[str], Split], names: Iterable[str]) -> dict[str, Callable[[], Split]]:
    """`Dataset.splits` from a function that lists a split by its name."""

    def checked(name: str) -> Split:
        found = split(name)
        # A stray copy would be scored twice. Only test splits have counts that all sources agree on.
        surplus = name == "test" and len(found.frames) > found.expected
        return dataclasses.replace(found, own_list=True) if surplus else found

    return {name: functools.cache(functools.partial(checked, name)) for name in names}


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A source of frames. Each split is listed when first asked for."""

    name: str
    source: str
    splits: Mapping[str, Callable[[], Split]]
    # What each truth type is, and which download has it. The first is camera z, and the default for training.
    truth_types: Mapping[str, str] = dataclasses.field(default_factory=lambda: {DEPTH: "the dataset's depth maps"})
    prepared: bool = False
    settings: tuple[Path | str, ...] = ()  # what else the frames depend on: calibration files, or a fingerprint

    def split(self, name: str) -> Split:
        """The split called `name`, which must have frames."""
        if name not in self.splits:
            raise InputError(f"{self.source}: has no split {name!r}; it has {', '.join(self.splits)}")
        split = self.splits[name]()
        if not split.frames:
            advice = f"{split.advice} If they are on disk, name the directory that they were unpacked in.".strip()
            raise InputError(f"{self.source}: found none of the {split.expected} {name} frames. {advice}")
        return split

    def truth_type(self, requested: str | None) -> str:
        """Checks a truth type that the user named, or gives the default."""
        if requested and requested not in self.truth_types:
            raise InputError(f"{self.source}: has no truth type {requested!r}; it has {', '.join(self.truth_types)}")
        return requested or next(iter(self.truth_types))
