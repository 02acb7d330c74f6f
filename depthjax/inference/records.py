"""The names of outputs, and the record that tells a prediction's own files from any others.

Files are named relative to the output directory, so a video's frame is `<stem>.frames/000000.npy`.
"""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from depthjax import files
from depthjax.errors import InputError
from depthjax.threads import ordered_map

FORMAT_VERSION = 1
ENDINGS = {
    "npy": ".npy",
    "png": ".png",
    "preview": ".preview.jpg",
    "ply": ".ply",
    "uncertainty": files.UNCERTAINTY_ENDING,
}
VIDEO_PREVIEW, VIDEO_FRAMES, RECORD = ".preview.mp4", ".frames", ".json"
_FRAME_NUMBER = re.compile(r"(?<=/)\d{6,}(?=\.)")
_SAME_PREDICTION_S = 60  # The longest that a record without digests precedes its outputs.
Digests = dict[str, str]  # SHA-256, by name


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def entry_of(name: str) -> str:
    """The entry of the output directory that is, or holds, this file."""
    return name.partition("/")[0]


def _kind_of(name: str) -> str:
    """A name that all frames of one format share."""
    return _FRAME_NUMBER.sub("*", name)


def names_on_disk(directory: Path, stem: str) -> list[str]:
    """Whatever is named like an output with this stem."""
    frames = (f"{stem}{VIDEO_FRAMES}/{path.name}" for path in files.entries(directory / f"{stem}{VIDEO_FRAMES}"))
    kinds = {f"{stem}{VIDEO_FRAMES}/*{ending}" for ending in ENDINGS.values()}
    single = (stem + ending for ending in (*ENDINGS.values(), VIDEO_PREVIEW))
    return [*(n for n in single if os.path.lexists(directory / n)), *(n for n in frames if _kind_of(n) in kinds)]


class Record(NamedTuple):
    """What an earlier prediction says that it wrote."""

    path: Path
    source: str
    entries: frozenset[str]
    digests: Digests | None  # None before 0.4.0

    @classmethod
    def read(cls, directory: Path, stem: str) -> "Record | None":
        """None if there is no such file, or it is another program's."""
        with contextlib.suppress(InputError, KeyError, TypeError, AttributeError, ValueError):
            stored = files.read_json(path := directory / f"{stem}{RECORD}")
            entries = frozenset(map(entry_of, [*stored["outputs"], *stored.get("earlier_outputs", ())]))
            return cls(path, str(stored["input"]), entries, dict(stored["sha256"]) if "sha256" in stored else None)
        return None

    def own_digest(self, name: str) -> str | None:
        """The file's digest if the prediction wrote it, and None if the user has since changed it or put it there."""
        path = self.path.parent / name
        if entry_of(name) not in self.entries or not path.is_file():
            return None
        if self.digests is not None:
            return found if (found := _digest(path)) == self.digests.get(name) else None
        return _digest(path) if path.stat().st_ctime <= self.path.stat().st_ctime + _SAME_PREDICTION_S else None


@contextlib.contextmanager
def staging(out: Path, source: Path) -> Iterator[Path]:
    """An empty, hidden directory for an input's outputs. Its name is fixed, so the next run clears a killed one's."""
    directory = out / f".{hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:32]}.partial"
    shutil.rmtree(directory, ignore_errors=True)
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def publish(staged: Path, stem: str, source: Path, facts: dict[str, Any], earlier: Digests) -> dict[str, Any]:
    """Writes the record, and moves the staged outputs into place of the `earlier` ones in the same formats."""
    out, names = staged.parent, names_on_disk(staged, stem)
    kinds = set(map(_kind_of, names))
    kept = {name: value for name, value in earlier.items() if _kind_of(name) not in kinds}
    record = {
        "format_version": FORMAT_VERSION,
        "input": str(source.resolve()),
        "outputs": sorted(set(map(entry_of, names))),
        "earlier_outputs": sorted(set(map(_kind_of, kept))),
        **facts,
        "sha256": kept | dict(zip(names, ordered_map(_digest, [staged / name for name in names]), strict=True)),
    }
    try:
        # In this order, every output on disk matches the record on disk at any moment.
        files.write_json(staged / f"{stem}{RECORD}", record)
        for name in earlier.keys() - kept.keys():
            (out / name).unlink(missing_ok=True)
        for name in (f"{stem}{RECORD}", *names):
            (out / name).parent.mkdir(exist_ok=True)
            shutil.move(staged / name, out / name)  # The frames' directory may be a link to another disk.
    except OSError as error:
        raise InputError(f"{source}: cannot write its outputs in {out}: {error.strerror or error}") from error
    return record
