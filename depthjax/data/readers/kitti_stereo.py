"""KITTI Stereo 2015: 200 pairs with disparity. It includes frames of the Eigen split's test drives."""

import functools
from pathlib import Path

import numpy as np

from depthjax import files, images
from depthjax.data.calibration import Calibration
from depthjax.data.frames import DEPTH, Asset, Dataset, Frame, Split, ViewAsset
from depthjax.errors import InputError

_FRAMES = 200


def _depth(path: Path, focal_baseline: float) -> np.ndarray:
    disparity = images.read_depth(path, 256, bits=(16,))
    return np.divide(focal_baseline, disparity, out=np.zeros_like(disparity), where=disparity > 0)


def read(source: str, split_dir: Path | None) -> Dataset:
    """The benchmark's `training` frames are the only ones with truth, and make the split `train`."""
    root = files.existing_directory(source)
    folders = [folder for folder in files.directories(root, 2) if folder.name.lower() == "training"] or [root]
    left, right, truth, calibrations = (
        files.merged_by_stem([folder / name for folder in folders], (".txt" if "calib" in name else ".png",))
        for name in ("image_2", "image_3", "disp_occ_0", "calib_cam_to_cam")
    )

    def frame(name: str) -> Frame:
        number = name.removesuffix("_10")
        if number not in calibrations:
            raise InputError(f"{left[name]}: has no calib_cam_to_cam/{number}.txt; it is in data_scene_flow_calib.zip")
        calibration = Calibration(calibrations[number])
        camera, baseline = calibration.camera("P_rect_02"), calibration.kitti_baseline()
        truths, views = {}, {}
        if name in truth:
            truths[DEPTH] = Asset(truth[name], functools.partial(_depth, truth[name], camera.fx * baseline))
        if name in right:
            views["right"] = ViewAsset.stereo(Asset.image(right[name]), baseline)
        if following := left.get(f"{number}_11"):
            views["next"] = ViewAsset(Asset.image(following), None)
        return Frame(name, "", camera, Asset.image(left[name]), truths, views, size=calibration.size("S_rect_02"))

    def split() -> Split:
        frames = [frame(name) for name in left if name.endswith("_10")]
        return Split(frames, _FRAMES, "The rest are in training/ of data_scene_flow.zip.")

    truth_types = {DEPTH: "camera z from the disparity in disp_occ_0"}
    return Dataset(
        "kitti_stereo", source, {"train": functools.cache(split)}, truth_types, settings=(*calibrations.values(),)
    )
