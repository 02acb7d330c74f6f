"""BTS's packaging: JPEG images and 16-bit millimetres, in `sync/` and `official_splits/`."""

import functools
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from depthjax import files
from depthjax.data.frames import Asset, Dataset, Split, lazy_splits
from depthjax.data.readers.nyu import kinect
from depthjax.data.split_lists import PublishedList, read_rows

LISTS = {
    "train": PublishedList.of_bts(
        "train_test_inputs/nyudepthv2_train_files_with_gt.txt",
        "66e2beb718a58c5c946c169f6e70cc6ae166ddd19f5618266fff52ff7443e0e9",
        1855580,
        "cc8aa211aea15232",
    ),
    "test": PublishedList.of_bts(
        "train_test_inputs/nyudepthv2_test_files_with_gt.txt",
        "e92c191d5835a22589b843c11b80cd7235d5bd0d4136e42a6debcea4511bf906",
        41047,
        "b69a1438e6b67601",
    ),
}
_FOLDERS = {"train": "sync", "test": "official_splits/test"}
_ADVICE = {"train": "The rest are in BTS's sync.zip.", "test": "BTS extracts the rest from nyu_depth_v2_labeled.mat."}


def find(folders: Sequence[Path]) -> Path | None:
    """The directory that holds this packaging."""
    return next((folder for folder in folders if any((folder / part).is_dir() for part in _FOLDERS.values())), None)


def read(source: str, root: Path, split_dir: Path | None) -> Dataset:
    """Lists the frames of BTS's two lists."""
    listing = functools.cache(files.files_by_stem)

    def scenes_of(name: str, scenes: set[str]) -> Path:
        """Each archive may have been unpacked into a directory of its own."""
        places = (folder / _FOLDERS[name] for folder in files.directories(files.local(source), 2))
        holding = (place for place in places if any(entry.name in scenes for entry in files.entries(place)))
        return kinect.only_copy(holding) or root / _FOLDERS[name]

    def split(name: str) -> Split:
        rows = read_rows(LISTS[name].locate(split_dir, root, files.local(source)))
        listed = {PurePosixPath(fields[0]) for _, fields in rows}
        frames, parent = [], scenes_of(name, {path.parent.name for path in listed})
        for path in sorted(listed):
            folder = path.parent.name
            found = listing(parent / folder, (".jpg", ".png"))
            if image := found.get(path.stem):
                depth = found.get(path.stem.replace("rgb_", "sync_depth_"))
                truths = {"raw": Asset.depth(depth, 1000)} if depth else {}
                frames.append(kinect.frame(f"{folder}_{path.stem}", folder, Asset.image(image), truths))
        own_list = LISTS[name].differs(f"{path.parent.name}/{path.stem}" for path in listed)
        return Split(frames, len(listed), _ADVICE[name], own_list=own_list)

    return Dataset("nyu", source, lazy_splits(split, kinect.SPLITS), kinect.RAW)
