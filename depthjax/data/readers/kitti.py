"""KITTI's raw drives in the Eigen split, with improved truth or projected scans."""

import functools
import itertools
import re
from pathlib import Path

import numpy as np

from depthjax import files
from depthjax.data.calibration import Calibration
from depthjax.data.frames import Asset, Dataset, Frame, Split, ViewAsset, lazy_splits
from depthjax.data.split_lists import PublishedList, read_rows
from depthjax.errors import InputError

LISTS = {
    "train": PublishedList.of_bts(
        "train_test_inputs/eigen_train_files_with_gt.txt",
        "3655308ee4a017094dc620402db3fc587d769cfbfa9a16c6d0f8de6dcbe109ec",
        3467886,
        "1e345aee3165af4a",
    ),
    "test": PublishedList.of_bts(
        "train_test_inputs/eigen_test_files_with_gt.txt",
        "8d0499af9ab4c0d1cd7944d572b0e0e4412feab1e73f4003038426fde699b53a",
        101394,
        "c36b48d363c4ea53",
    ),
}
TRUTH_TYPES = {
    "improved": "improved truth as camera z, from data_depth_annotated.zip",
    "raw": "single scans as camera z, from the drives' velodyne_points",
    "scanner_x": "single scans as the scanner's forward distance, from the drives' velodyne_points",
}
_DRIVE = r"\d{4}_\d\d_\d\d_drive_\d{4}_sync"
_LISTED_IMAGE = re.compile(rf"({_DRIVE})/image_02/data/(\d+)\.\w+$", re.IGNORECASE)


def project_scan(path: Path, cameras: Calibration, scanner: Calibration, *, scanner_x: bool) -> np.ndarray:
    """A scan as a depth map of the left colour camera, pixel for pixel as the published raw truth has it."""
    values = np.fromfile(path, np.float32)
    if not values.size or path.stat().st_size % 16:
        raise InputError(f"{path}: is truncated; a scan is a whole number of 16-byte points")
    points = values.reshape(-1, 4)
    points = points[points[:, 0] >= 0, :3].astype(float)
    projection = cameras.matrix("P_rect_02", 3, 4)
    rectify = projection[:, :3] @ cameras.matrix("R_rect_00", 3, 3)
    u, v, z = (
        rectify @ scanner.matrix("R", 3, 3) @ points.T + (rectify @ scanner.matrix("T", 3) + projection[:, 3])[:, None]
    )
    height, width = cameras.size("S_rect_02")
    with np.errstate(divide="ignore", invalid="ignore"):
        # The published truth subtracts one, after KITTI's MATLAB kit.
        columns, rows = np.round(u / z) - 1, np.round(v / z) - 1
    seen = (z > 0) & (columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)
    depth = np.full(height * width, np.inf)
    np.minimum.at(depth, (rows * width + columns)[seen].astype(int), (points[:, 0] if scanner_x else z)[seen])
    return np.where(np.isinf(depth), 0, depth).astype(np.float32).reshape(height, width)


class _Layout:
    """Finds drives, truth and calibrations wherever their archives were unpacked below the root."""

    def __init__(self, root: Path) -> None:
        self._drives: dict[str, list[Path]] = {}
        self.dates: dict[str, Path] = {}
        for folder in files.directories(root, 4):
            if re.fullmatch(_DRIVE, folder.name):
                self._drives.setdefault(folder.name, []).append(folder)
            elif re.fullmatch(r"\d{4}_\d\d_\d\d", folder.name) and (folder / "calib_cam_to_cam.txt").is_file():
                self.dates.setdefault(folder.name, folder)
        if not self._drives:
            raise InputError(f"{root}: has no KITTI drive, such as 2011_09_26/2011_09_26_drive_0001_sync")
        self._listing = functools.cache(self._list)
        self._calibration = functools.cache(self._read_calibration)

    def _list(self, drive: str, folder: str, suffixes: tuple[str, ...]) -> dict[str, Path]:
        return files.merged_by_stem([root / folder for root in self._drives.get(drive, [])], suffixes)

    def _read_calibration(self, date: str, name: str) -> Calibration:
        if date not in self.dates or not (self.dates[date] / name).is_file():
            raise InputError(f"{date}/{name} is missing; it is in {date}_calib.zip of KITTI's raw data")
        return Calibration(self.dates[date] / name)

    def frame(self, drive: str, number: int) -> Frame | None:
        """The frame with all that is on disk for it, or None without its left image."""

        def find(folder: str, *suffixes: str, offset: int = 0) -> Path | None:
            return self._listing(drive, folder, suffixes).get(f"{number + offset:010d}")

        if not (left := find("image_02/data", ".png", ".jpg")):
            return None
        cameras = self._calibration(drive[:10], "calib_cam_to_cam.txt")
        truths, views = {}, {}
        if improved := find("proj_depth/groundtruth/image_02", ".png"):
            truths["improved"] = Asset.depth(improved, 256)
        if scan := find("velodyne_points/data", ".bin"):
            project = functools.partial(
                project_scan, scan, cameras, self._calibration(drive[:10], "calib_velo_to_cam.txt")
            )
            truths["raw"] = Asset(scan, functools.partial(project, scanner_x=False))
            truths["scanner_x"] = Asset(scan, functools.partial(project, scanner_x=True))
        if right := find("image_03/data", ".png", ".jpg"):
            views["right"] = ViewAsset.stereo(Asset.image(right), cameras.kitti_baseline())
        if following := find("image_02/data", ".png", ".jpg", offset=1):
            views["next"] = ViewAsset(Asset.image(following), None)
        camera, size = cameras.camera("P_rect_02"), cameras.size("S_rect_02")
        return Frame(f"{drive}_{number:010d}", drive, camera, Asset.image(left), truths, views, size=size)


def read(source: str, split_dir: Path | None) -> Dataset:
    """Lists the frames of the BTS lists of the Eigen split."""
    root = files.existing_directory(source)
    layout = _Layout(root)

    def split(name: str) -> Split:
        path = LISTS[name].locate(split_dir, root)
        listed = {}
        for line, fields in read_rows(path):
            if not (match := _LISTED_IMAGE.search(fields[0])):
                raise InputError(f"{path}, line {line}: {fields[0]!r} is not DATE/DRIVE/image_02/data/NUMBER.png")
            key = match[1].lower(), int(match[2])
            listed[key] = layout.frame(*key)
        lacking = sorted({drive for (drive, _), frame in listed.items() if frame is None})
        by_date = itertools.groupby(lacking, lambda drive: drive[:10])
        drives = "; ".join(f"{date} drives {' '.join(drive[17:21] for drive in group)}" for date, group in by_date)
        advice = f"The rest are in KITTI's raw data (synced and rectified): {drives}."
        frames = [frame for _, frame in sorted(listed.items()) if frame]
        return Split(frames, len(listed), advice, own_list=LISTS[name].differs(f"{d}/{n}" for d, n in listed))

    settings = tuple(path for folder in layout.dates.values() for path in sorted(folder.glob("calib_*.txt")))
    splits = lazy_splits(split, LISTS)
    return Dataset("kitti", source, splits, TRUTH_TYPES, settings=settings)
