"""Which files are inputs, and a name for each one's outputs that overwrites nothing but its own earlier outputs."""

import contextlib
import hashlib
import itertools
import logging
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from depthjax import files, images
from depthjax.errors import InputError, abridge

log = logging.getLogger(__name__)
Digests = dict[str, str | None]  # by name; None where a record cannot tell, as that of an unfinished prediction
_CAMERA_SUFFIXES = frozenset({".heic", ".heif", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2"})
VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts"})
ENDINGS = {
    "npy": ".npy",
    "png": ".png",
    "preview": ".preview.jpg",
    "ply": ".ply",
    "uncertainty": files.UNCERTAINTY_ENDING,
}
VIDEO_PREVIEW, VIDEO_FRAMES, RECORD = ".preview.mp4", ".frames", ".json"


def is_video(path: Path) -> bool:
    """By the file's name."""
    return path.suffix.lower() in VIDEO_SUFFIXES


class Claim(NamedTuple):
    """The stem of an input's outputs, and its earlier outputs under that stem."""

    stem: str
    earlier: Digests


def digest(path: Path) -> str | None:
    """A file's SHA-256. A directory has none."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _record(directory: Path, stem: str) -> tuple[str | None, Digests]:
    """The input whose outputs have this stem, and those outputs, if an earlier prediction left a record."""
    with contextlib.suppress(InputError, KeyError, TypeError, AttributeError):
        record = files.read_json(directory / f"{stem}{RECORD}")
        names = [*record["outputs"], *record.get("earlier_outputs", ())]
        return str(record["input"]), {str(name): record.get("sha256", {}).get(name) for name in names}
    return None, {}


def _is_unchanged(path: Path, outputs: Digests) -> bool:
    """Whether `path` is one of `outputs`, and not a file that the user has since given its name."""
    return path.name in outputs and path.exists() and outputs[path.name] in (None, digest(path))


def _is_output(path: Path) -> bool:
    return any(
        _is_unchanged(path, _record(path.parent, stem)[1]) for stem in {path.stem.removesuffix(".preview"), path.stem}
    )


def _expand(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    suffixes, entries = images.image_suffixes() | VIDEO_SUFFIXES, files.entries(path)
    if unread := [p.name for p in entries if p.suffix.lower() in _CAMERA_SUFFIXES - suffixes]:
        log.warning(f"{path}: {abridge(unread)} cannot be read in that format; convert to JPEG")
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


def _earlier_claims(inputs: Sequence[Path], out: Path) -> dict[str | None, Claim]:
    """What each input was given before, by its resolved path."""
    wanted = {path.stem for path in inputs}
    stems = (path.stem for path in out.glob(f"*{RECORD}"))
    records = {stem: _record(out, stem) for stem in stems if {stem, stem.rpartition("-")[0]} & wanted}
    return {owner: Claim(stem, outputs) for stem, (owner, outputs) in sorted(records.items())}


def claim_stems(inputs: Sequence[Path], out: Path, formats: Collection[str]) -> list[Claim]:
    """For each input, the stem that it had before, else its own if that is free, else that with -2, -3, ..."""
    existing, earlier = {_key(path.name) for path in out.iterdir()}, _earlier_claims(inputs, out)
    taken = {_key(path.resolve().name) for path in inputs if path.resolve().parent == out.resolve()}
    numbers: dict[str, Iterator[int]] = {}  # Kept per stem, or many inputs with one name would take quadratic time.

    def candidates(path: Path) -> Iterator[tuple[Claim, Collection[str]]]:
        """Each with the names that it may replace."""
        if claim := earlier.get(str(path.resolve())):
            own = {name: value for name, value in claim.earlier.items() if _is_unchanged(out / name, claim.earlier)}
            yield Claim(claim.stem, own), (claim.stem + RECORD, *own)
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
