"""Which files are inputs, and a name for each one's outputs that overwrites nothing but its own earlier outputs."""

import itertools
import logging
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from depthjax import files, images
from depthjax.errors import InputError, abridge
from depthjax.storage import records
from depthjax.storage.records import ENDINGS, RECORD, VIDEO_FRAMES, VIDEO_PREVIEW, Record
from depthjax.threads import ordered_map

log = logging.getLogger(__name__)
_CAMERA_SUFFIXES = frozenset({".heic", ".heif", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"})
_OTHER_VIDEO_SUFFIXES = frozenset({".wmv", ".flv", ".ogv", ".mxf"})
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".m2ts", ".ts", ".3gp"}
)


def is_video(path: Path) -> bool:
    """By the file's name."""
    return path.suffix.lower() in VIDEO_SUFFIXES


class Claim(NamedTuple):
    """The stem of an input's outputs, and its earlier outputs under that stem."""

    stem: str
    earlier: records.Digests


def _is_output(path: Path) -> bool:
    found = (Record.read(path.parent, stem) for stem in {path.stem.removesuffix(".preview"), path.stem})
    return any(record and record.own_digest(path.name) for record in found)


def _expand(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    suffixes, entries = images.image_suffixes() | VIDEO_SUFFIXES, files.entries(path)
    for others, remedy in ((_CAMERA_SUFFIXES - suffixes, "JPEG"), (_OTHER_VIDEO_SUFFIXES, "MP4")):
        if unread := [p.name for p in entries if p.suffix.lower() in others]:
            log.warning(f"{path}: {abridge(unread)} cannot be read in that format; convert to {remedy}")
    if not (found := [p for p in entries if p.suffix.lower() in suffixes and p.is_file() and not _is_output(p)]):
        raise InputError(f"{path}: has no images or videos; folders inside it are not searched")
    yield from found


def list_inputs(inputs: files.PathLike | Sequence[files.PathLike]) -> list[Path]:
    """Each file once, with folders replaced by the images and videos in them."""
    given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    return list({path.resolve(): path for one in given for path in _expand(Path(one).expanduser())}.values())


def _key(name: str) -> str:
    return files.normal_name(name).casefold()  # Some file systems ignore case, and how accents are stored.


def output_names(path: Path, stem: str, formats: Collection[str]) -> list[str]:
    """What predicting `path` writes, besides its record."""
    if not is_video(path):
        return [stem + ENDINGS[kind] for kind in formats]
    return sorted({stem + (VIDEO_PREVIEW if kind == "preview" else VIDEO_FRAMES) for kind in formats})


def _earlier_records(inputs: Sequence[Path], out: Path) -> dict[str, Record]:
    """By the input's resolved path. An input that has moved on to a higher number has its latest."""
    wanted = {path.stem for path in inputs}
    stems = sorted((path.stem for path in out.glob(f"*{RECORD}")), key=lambda stem: (len(stem), stem))
    found = (Record.read(out, stem) for stem in stems if {stem, stem.rpartition("-")[0]} & wanted)
    return {record.source: record for record in found if record}


def _claim_again(record: Record) -> tuple[Claim, Collection[str]]:
    """An earlier stem, and the entries that hold none of the user's files under an output's name."""
    names = records.names_on_disk(record.path.parent, record.path.stem)
    own = {name: value for name, value in zip(names, ordered_map(record.own_digest, names), strict=True) if value}
    others = {records.entry_of(name) for name in names if name not in own}
    return Claim(record.path.stem, own), {record.path.name, *record.entries - others}


def claim_stems(inputs: Sequence[Path], out: Path, formats: Collection[str]) -> list[Claim]:
    """For each input, the stem that it had before, else its own if that is free, else that with -2, -3, ..."""
    existing, earlier = {_key(path.name) for path in out.iterdir()}, _earlier_records(inputs, out)
    root = out.resolve()
    taken = {_key(path.relative_to(root).parts[0]) for path in map(Path.resolve, inputs) if root in path.parents}
    numbers: dict[str, Iterator[int]] = {}  # Kept per stem, or many inputs with one name would take quadratic time.

    def candidates(path: Path) -> Iterator[tuple[Claim, Collection[str]]]:
        """Each with the names that it may replace."""
        if record := earlier.get(str(path.resolve())):
            yield _claim_again(record)
        for number in numbers.setdefault(_key(path.stem), itertools.count(1)):
            yield Claim(path.stem if number == 1 else f"{path.stem}-{number}", {}), ()

    claims = []
    for path in inputs:
        for claim, replaceable in candidates(path):
            names = {_key(name) for name in (claim.stem + RECORD, *output_names(path, claim.stem, formats))}
            if not names & taken and not (names - set(map(_key, replaceable))) & existing:
                break
        taken |= names
        claims.append(claim)
    return claims
