"""Generated streets. The source is a seed, or settings such as `seed=1,train=5000,size=192x640`."""

import dataclasses
import functools
from pathlib import Path

import numpy as np

from depthjax import images
from depthjax.data import streets
from depthjax.data.frames import DEPTH, Asset, Dataset, Frame, Split, ViewAsset, lazy_splits
from depthjax.errors import InputError
from depthjax.ops import Camera, Pose

_SPLITS = ("train", "test")
_MOST_SCENES = 1_000_000
_FOCAL_PER_WIDTH = 0.58  # KITTI's field of view, 82 degrees.


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that decides the scenes."""

    seed: int = 0
    train: int = 1000
    test: int = 100
    height: int = 96
    width: int = 320
    baseline: float = 0.54

    @classmethod
    def parse(cls, source: str) -> "Settings":
        """Reads comma-separated `key=value` pairs."""
        try:
            pairs = dict(part.split("=") if "=" in part else ["seed", part] for part in source.split(",") if part)
            if "size" in pairs:
                pairs["height"], pairs["width"] = pairs.pop("size").split("x")
            settings = cls(**{key: type(getattr(cls, key))(value) for key, value in pairs.items()})
            counts = settings.train, settings.test
            if (
                min(settings.seed, *counts, settings.height) < 0
                or max(counts) > _MOST_SCENES
                or not settings.baseline > 0
            ):
                raise ValueError("out of range")
        except (ValueError, AttributeError, TypeError) as error:
            raise InputError(
                f"synthetic:{source} is neither a prepared directory nor settings like synthetic:seed=0,train=1000,"
                f"test=100,size=96x320,baseline=0.54, with at most {_MOST_SCENES:,} scenes"
            ) from error
        images.require_size(f"synthetic:{source}", settings.height, settings.width)
        return settings

    @property
    def camera(self) -> Camera:
        """The intrinsics of every view."""
        return Camera.centred(_FOCAL_PER_WIDTH * self.width, self.height, self.width)

    def path(self, split: str, index: int) -> tuple[np.random.Generator, tuple[Pose, Pose]]:
        """A scene's own random stream, and the camera's path, which is its first draw."""
        rng = np.random.default_rng([self.seed, _SPLITS.index(split), index])
        return rng, streets.camera_path(rng)


@functools.lru_cache(32)  # The image and its depth come from one rendering.
def render(settings: Settings, split: str, index: int, frame: int, baseline: float) -> tuple[np.ndarray, np.ndarray]:
    """A scene's image and depth in frame 0 or 1, from `baseline` metres to the right."""
    street = streets.random_street(*settings.path(split, index))
    return streets.render(street, settings.camera, (settings.height, settings.width), frame=frame, baseline=baseline)


def _frame(settings: Settings, split: str, index: int) -> Frame:
    name = f"{split}_{index:06d}"

    def asset(part: int, frame: int = 0, baseline: float = 0.0) -> Asset:
        return Asset(f"{name} of {settings}", lambda: render(settings, split, index, frame, baseline)[part].copy())

    now, later = settings.path(split, index)[1]
    rotation = later.rotation @ now.rotation.T
    motion = Pose(rotation.astype(np.float32), (later.translation - rotation @ now.translation).astype(np.float32))
    views = {
        "right": ViewAsset.stereo(asset(0, baseline=settings.baseline), settings.baseline),
        "next": ViewAsset(asset(0, frame=1), motion),
    }
    return Frame(name, name, settings.camera, asset(0), {DEPTH: asset(1)}, views)


def read(source: str, split_dir: Path | None) -> Dataset:
    """Training and test scenes come from separate random streams."""
    settings = Settings.parse(source)

    def split(name: str) -> Split:
        count = getattr(settings, name)
        return Split([_frame(settings, name, index) for index in range(count)], count)

    splits = lazy_splits(split, _SPLITS)
    return Dataset("synthetic", f"synthetic:{source}", splits, {DEPTH: "exact camera z"})
