"""The names of outputs, and the record that tells a prediction's own files from any others.

Files are named relative to the output directory, so a video's frame is `<stem>.frames/000000.npy`.
"""

import contextlib
import functools
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from depthjax import files
from depthjax.errors import InputError, abridge
from depthjax.threads import ordered_map

FORMAT_VERSION = 1
ENDINGS = {
    "npy": ".npy",
    "png": ".png",
    "preview": ".preview.jpg",
    "ply": ".ply",
    "uncertainty": ".uncertainty.npy",
}
VIDEO_PREVIEW, VIDEO_FRAMES, RECORD = ".preview.mp4", ".frames", ".json"
RELATIVE = "relative"  # A record's `units`, unless they are metres.
_FRAME_NUMBER = re.compile(r"(?<=/)\d{6,}(?=\.)")
_SAME_PREDICTION_S = 60  # The longest that a record without digests precedes its outputs.
Digests = dict[str, str]  # SHA-256, by name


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
    relative: frozenset[str]  # the kinds of output whose depth has an unknown scale
    superseded: frozenset[str]  # the kinds of `.npy` that are older than their PNG, and perhaps another model's
    digests: Digests | None  # None before 0.4.0
    frames: int
    weights: dict[str, str]  # the CRC-32 of those that made each kind of output; empty before 0.9.2

    @classmethod
    def read(cls, directory: Path, stem: str) -> "Record | None":
        """None if there is no such file, or it is another program's."""
        with contextlib.suppress(InputError, KeyError, TypeError, AttributeError, ValueError):
            stored = files.read_json(path := directory / f"{stem}{RECORD}")
            entries = frozenset(map(entry_of, [*stored["outputs"], *stored.get("earlier_outputs", ())]))
            digests = dict(stored["sha256"]) if "sha256" in stored else None
            latest = set(map(_kind_of, digests or entries)) - set(stored.get("earlier_outputs", ()))
            relative = {*stored.get("earlier_relative", ()), *(latest if stored.get("units") == RELATIVE else ())}
            arrays = {kind.removesuffix(".png") + ".npy" for kind in latest if kind.endswith(".png")}
            superseded = frozenset({*stored.get("earlier_superseded", ()), *arrays - latest})
            weights = dict(stored.get("earlier_weights", {})) | dict.fromkeys(latest, stored.get("weights_crc32", ""))
            frames = int(stored.get("frames", 0))
            return cls(path, str(stored["input"]), entries, frozenset(relative), superseded, digests, frames, weights)
        return None

    def own_digest(self, name: str) -> str | None:
        """The file's digest if the prediction wrote it, and None if the user has since changed it or put it there."""
        path = self.path.parent / name
        if entry_of(name) not in self.entries or not path.is_file():
            return None
        if self.digests is not None:
            return found if (found := files.digest(path)) == self.digests.get(name) else None
        file, record, number = path.stat(), self.path.stat(), _FRAME_NUMBER.search(name)
        # Moving a file keeps its time of modification, and copying a directory renews every time of change.
        later = max(file.st_mtime - record.st_mtime, file.st_ctime - record.st_ctime) > _SAME_PREDICTION_S
        return None if later or (number and int(number[0]) >= self.frames) else files.digest(path)


@functools.lru_cache(4)
def _read_once(directory: Path, stem: str, version: tuple[int, ...]) -> Record | None:
    """Reading a video's record again for each of its frames would take quadratic time."""
    return Record.read(directory, stem)


def _records_of(path: Path) -> Iterator[tuple[Record, str]]:
    """The records that may list this file or frame, or what it links to, each with its name there."""
    for one in {path.absolute(), path.resolve()}:
        places = [(one.parent, one.stem, one.name)]
        if (folder := one.parent).name.endswith(VIDEO_FRAMES):
            places.append((folder.parent, folder.name.removesuffix(VIDEO_FRAMES), f"{folder.name}/{one.name}"))
        for directory, stem, name in places:
            with contextlib.suppress(OSError):
                status = (directory / f"{stem}{RECORD}").stat()
                if record := _read_once(directory, stem, (status.st_ino, status.st_ctime_ns, status.st_size)):
                    yield record, name


def is_relative(path: Path) -> bool:
    """Whether a prediction wrote this file with depth of unknown scale."""
    return any(_kind_of(name) in record.relative and record.own_digest(name) for record, name in _records_of(path))


def is_superseded(path: Path) -> bool:
    """Whether a prediction wrote this `.npy`, and a later one a PNG alone."""
    return any(_kind_of(name) in record.superseded and record.own_digest(name) for record, name in _records_of(path))


def weights_of(path: Path) -> str:
    """What identifies the weights that predicted this file; empty if unknown."""
    return max((str(record.weights.get(_kind_of(name), "")) for record, name in _records_of(path)), default="")


@contextlib.contextmanager
def staging(out: Path) -> Iterator[Path]:
    """A new directory in which to make an input's outputs. It is removed if that fails, and else by `publish`."""
    directory = out / f"predicting-{uuid.uuid4().hex[:12]}.partial"
    try:
        yield directory
    except BaseException:
        shutil.rmtree(directory, ignore_errors=True)
        raise


def _digests(directory: Path, names: Sequence[str]) -> Digests:
    return dict(zip(names, ordered_map(files.digest, [directory / name for name in names]), strict=True))


def publish(staged: Path, stem: str, source: Path, facts: dict[str, Any], earlier: Digests) -> dict[str, Any]:
    """Writes the record, and moves the staged outputs into place of the `earlier` ones in the same formats."""
    out, names = staged.parent, names_on_disk(staged, stem)
    kinds = set(map(_kind_of, names))
    kept = {name: value for name, value in earlier.items() if _kind_of(name) not in kinds}
    kept_kinds = set(map(_kind_of, kept))
    before = Record.read(out, stem) if kept else None
    record = {
        "format_version": FORMAT_VERSION,
        "input": str(source.resolve()),
        "outputs": sorted(set(map(entry_of, names))),
        "earlier_outputs": sorted(kept_kinds),
        "earlier_relative": sorted(before.relative & kept_kinds) if before else [],
        "earlier_superseded": sorted(before.superseded & kept_kinds) if before else [],
        "earlier_weights": {kind: before.weights.get(kind, "") for kind in sorted(kept_kinds)} if before else {},
        **facts,
        "sha256": kept | _digests(staged, names),
    }
    files.write_json(staged / f"{stem}{RECORD}", record)
    try:
        # A video can take hours, in which the names that were free or its own may have ceased to be.
        replaced = _digests(out, [name for name in names_on_disk(out, stem) if _kind_of(name) in kinds])
        if changed := [name for name, value in replaced.items() if value != earlier.get(name)]:
            raise InputError(f"{source}: {abridge(changed)} changed meanwhile, so its new outputs are in {staged}")
        # In this order, every output on disk matches the record on disk at any moment.
        for name in replaced:
            (out / name).unlink()
        for name in (f"{stem}{RECORD}", *names):
            (out / name).parent.mkdir(exist_ok=True)
            shutil.move(staged / name, out / name)  # The frames' directory may be a link to another disk.
    except OSError as error:
        raise InputError(f"{source}: cannot move its outputs from {staged}: {error.strerror or error}") from error
    shutil.rmtree(staged, ignore_errors=True)
    return record
