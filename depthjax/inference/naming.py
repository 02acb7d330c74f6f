"""Which files are inputs, and a name for each one's outputs that overwrites nothing but its own earlier outputs."""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from depthjax import files, images
from depthjax.errors import InputError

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


def _record(directory: Path, stem: str) -> tuple[str | None, list[str]]:
    """The input whose outputs have this stem, and those outputs, if an earlier prediction left a record."""
    with contextlib.suppress(InputError, KeyError, TypeError):
        record = files.read_json(directory / f"{stem}{RECORD}")
        return str(record["input"]), [str(name) for name in record["outputs"]]
    return None, []


def _is_output(path: Path) -> bool:
    return path.name in _record(path.parent, path.stem.removesuffix(".preview"))[1] + _record(path.parent, path.stem)[1]


def _expand(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    suffixes = images.image_suffixes() | VIDEO_SUFFIXES
    found = [p for p in files.entries(path) if p.suffix.lower() in suffixes and p.is_file() and not _is_output(p)]
    if not found:
        raise InputError(f"{path}: has no images or videos; folders inside it are not searched")
    yield from found


def list_inputs(inputs: Sequence[files.PathLike]) -> list[Path]:
    """Each file once, with folders replaced by the images and videos in them."""
    return list({path.resolve(): path for given in inputs for path in _expand(Path(given))}.values())


def _key(name: str) -> str:
    return files.normal_name(name).casefold()  # Some file systems ignore case, and how accents are stored.


def output_names(path: Path, stem: str, formats: Collection[str]) -> list[str]:
    """What predicting `path` writes, besides its record."""
    if not is_video(path):
        return [stem + ENDINGS[kind] for kind in formats]
    return sorted({stem + (VIDEO_PREVIEW if kind == "preview" else VIDEO_FRAMES) for kind in formats})


def _earlier_claims(inputs: Sequence[Path], out: Path) -> dict[str | None, tuple[str, list[str]]]:
    """The stem and outputs that each input was given before, by its resolved path."""
    wanted = {path.stem for path in inputs}
    stems = (path.stem for path in out.glob(f"*{RECORD}"))
    records = {stem: _record(out, stem) for stem in stems if {stem, stem.rpartition("-")[0]} & wanted}
    return {owner: (stem, outputs) for stem, (owner, outputs) in sorted(records.items())}


def claim_stems(inputs: Sequence[Path], out: Path, formats: Collection[str]) -> list[tuple[str, list[str]]]:
    """For each input, its own stem if that is free, else with -2, -3, ..., and its earlier outputs under that stem."""
    existing, earlier = {_key(path.name) for path in out.iterdir()}, _earlier_claims(inputs, out)
    taken = {_key(path.resolve().name) for path in inputs if path.resolve().parent == out.resolve()}
    numbers: dict[str, Iterator[int]] = {}  # Kept per stem, or many inputs with one name would take quadratic time.

    def candidates(path: Path) -> Iterator[tuple[str, list[str]]]:
        if claim := earlier.get(str(path.resolve())):
            yield claim
        for number in numbers.setdefault(_key(path.stem), itertools.count(1)):
            yield path.stem if number == 1 else f"{path.stem}-{number}", []

    claims = []
    for path in inputs:
        for stem, own in candidates(path):
            names = {_key(name) for name in (stem + RECORD, *output_names(path, stem, formats))}
            replaceable = {_key(name) for name in (stem + RECORD, *own)} if own else set()
            if not names & taken and not (names - replaceable) & existing:
                break
        taken |= names
        claims.append((stem, own))
    return claims
