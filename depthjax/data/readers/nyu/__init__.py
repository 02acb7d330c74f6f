"""NYU Depth v2, in whichever of four packagings lies in the source."""

import logging
from pathlib import Path

from depthjax import files
from depthjax.data.frames import Dataset
from depthjax.data.readers.nyu import bts, densedepth, kinect, labelled, tfds_copy
from depthjax.errors import InputError

log = logging.getLogger(__name__)


def read(source: str, split_dir: Path | None) -> Dataset:
    """BTS comes first, since its directory usually holds the labelled file too, and more frames than that."""
    path = Path(source).expanduser().absolute()
    if path.is_file() and path.suffix.lower() == ".mat":
        return labelled.read(source, path, split_dir)
    folders = list(files.directories(files.existing_directory(source), 2))
    found = [(packaging, where) for packaging in (bts, densedepth, tfds_copy) if (where := packaging.find(folders))]
    if len(found) > 1:
        raise InputError(f"{source}: holds several copies of NYU; name one of {', '.join(str(w) for _, w in found)}")
    labelled_sets = labelled.find(folders)
    if found:
        if labelled_sets:
            log.info(f"{source}: the labelled set is not read; for that one, give nyu:{labelled_sets[0]}")
        return found[0][0].read(source, found[0][1], split_dir)
    if file := kinect.only_copy(labelled_sets):
        return labelled.read(source, file, split_dir)
    raise InputError(
        f"{source}: has none of NYU's packagings: sync/ or official_splits/ (BTS), nyu2_test.csv or nyu2_train.csv "
        f"(DenseDepth), {labelled.FILE}, or TFDS's nyu_depth_v2"
    )
