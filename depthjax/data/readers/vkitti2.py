"""Virtual KITTI 2. It has no official split, so ours holds out one scene with all its variants."""

import collections
import functools
from pathlib import Path

import numpy as np

from depthjax import files, images
from depthjax.data.frames import DEPTH, Asset, Dataset, Frame, Split, ViewAsset, lazy_splits
from depthjax.data.splits import seeded_rank
from depthjax.errors import InputError
from depthjax.ops import Camera, Pose

SCENES = {"Scene01": 447, "Scene02": 233, "Scene06": 270, "Scene18": 339, "Scene20": 837}  # frames per variant
TEST_SCENE = min(SCENES, key=seeded_rank)
_VARIANTS = 10
_BASELINE = 0.532725
_SIZES = {(620.5, 187.0): (375, 1242)}  # The released principal point is the centre of the released images.
_SKY_M = 655.345  # Just below 65535 cm, the far plane.


def _depth(path: Path) -> np.ndarray:
    depth = images.read_depth(path, 100, bits=(16,))
    return np.where(depth < _SKY_M, depth, np.float32(0))


def _left_camera_rows(path: Path, count: int) -> dict[int, np.ndarray]:
    """The `count` numbers of each frame, from a table with a header and a row per frame and camera."""
    try:
        table = np.loadtxt(files.read_text(path).splitlines(), skiprows=1, ndmin=2)
        return {int(row[0]): row[2:].reshape(count) for row in table if row[1] == 0}
    except (ValueError, IndexError) as error:
        raise InputError(f"{path}: should have a header, then rows of frame, camera and {count} numbers") from error


def _motion(poses: dict[int, np.ndarray], number: int) -> Pose | None:
    if number not in poses or number + 1 not in poses:
        return None
    motion = (poses[number + 1].reshape(4, 4) @ np.linalg.inv(poses[number].reshape(4, 4))).astype(np.float32)
    return Pose(motion[:3, :3], motion[:3, 3])


def _variant(scene: str, variant: str, roots: list[Path]) -> list[Frame]:
    """The frames of one variant, whose three archives may have been unpacked into separate trees."""
    left, right, truth = (
        files.merged_by_stem([root / "frames" / folder for root in roots], (".jpg", ".png"))
        for folder in ("rgb/Camera_0", "rgb/Camera_1", "depth/Camera_0")
    )
    if not left:
        return []
    tables = files.merged_by_stem(roots, (".txt",))
    if "intrinsic" not in tables:
        raise InputError(f"{roots[0]}: has no intrinsic.txt; it is in vkitti_2.0.3_textgt.tar.gz")
    cameras = _left_camera_rows(tables["intrinsic"], 4)
    poses = _left_camera_rows(tables["extrinsic"], 16) if "extrinsic" in tables else {}
    frames = []
    for stem, path in left.items():
        if not (digits := stem.removeprefix("rgb_")).isdigit():
            continue
        if (number := int(digits)) not in cameras:
            raise InputError(f"{tables['intrinsic']}: has no row for frame {number} of camera 0")
        truths, views = {}, {}
        if depth := truth.get(f"depth_{digits}"):
            truths[DEPTH] = Asset(depth, functools.partial(_depth, depth))
        if stem in right:
            views["right"] = ViewAsset.stereo(Asset.image(right[stem]), _BASELINE)
        if following := left.get(f"rgb_{number + 1:05d}"):
            views["next"] = ViewAsset(Asset.image(following), _motion(poses, number))
        camera = Camera(*cameras[number].tolist())
        name, size = f"{scene}_{variant}_{digits}", _SIZES.get((camera.cx, camera.cy))
        frames.append(Frame(name, scene, camera, Asset.image(path), truths, views, size=size))
    return frames


def read(source: str, split_dir: Path | None) -> Dataset:
    """Lists the left camera of every scene and variant."""
    variants = collections.defaultdict(list)
    for folder in files.directories(files.existing_directory(source), 4):
        if folder.parent.name in SCENES:
            variants[folder.parent.name, folder.name].append(folder)

    def split(name: str) -> Split:
        scenes = [scene for scene in SCENES if (scene == TEST_SCENE) == (name == "test")]
        frames = [f for key in sorted(variants) if key[0] in scenes for f in _variant(*key, variants[key])]
        advice = f"The rest are {', '.join(scenes)} of vkitti_2.0.3_rgb.tar."
        return Split(frames, _VARIANTS * sum(SCENES[scene] for scene in scenes), advice)

    truth_types = {DEPTH: "rendered camera z without the sky, from vkitti_2.0.3_depth.tar"}
    return Dataset("vkitti2", source, lazy_splits(split, ("train", "test")), truth_types)
