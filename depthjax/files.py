"""Finding, reading and writing files in the same way everywhere."""

import contextlib
import hashlib
import json
import os
import unicodedata
import uuid
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
from etils import epath

from depthjax.errors import InputError

PathLike = str | os.PathLike[str]
_LITTER = (".", "__MACOSX")
LOCK = ".lock"  # It stays in a directory that has been `locked`.


def cache_directory() -> Path:
    """Where compiled programs, split lists and automatically prepared datasets are kept."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "depthjax"
    return Path(os.environ.get("DEPTHJAX_CACHE") or default).expanduser().absolute()


def location(path: PathLike) -> epath.Path:
    """An absolute local path, or a bucket's URL."""
    text = os.fspath(path)
    return epath.Path(text if "://" in text else os.path.abspath(os.path.expanduser(text)))


def local(path: PathLike) -> Path:
    """`location`, for what cannot be in a bucket."""
    if "://" in os.fspath(path):
        raise InputError(f"{path}: should be a local path")
    return Path(location(path))


def existing_directory(path: PathLike) -> Path:
    """`path`, which must be a local directory."""
    if not os.fspath(path):
        raise InputError("the data source has no directory; write it as DATASET:DIRECTORY")
    directory = Path(path).expanduser().absolute()
    if directory.is_file():
        raise InputError(f"{path}: is a file; name a directory, after unpacking any archive")
    if not directory.is_dir():
        raise InputError(f"{path}: no such directory")
    return directory


def entries(directory: Path) -> list[Path]:
    """The directory's entries in name order, without what file managers and archivers leave behind."""
    if not os.path.isdir(directory):  # `Path.is_dir` raises for a name that is too long to exist.
        return []
    return sorted(path for path in directory.iterdir() if not path.name.startswith(_LITTER))


def child(directory: Path, name: str) -> Path:
    """The entry called `name` in any letter case, or where it would be."""
    exact = directory / name
    return exact if exact.exists() else next((p for p in entries(directory) if p.name.lower() == name.lower()), exact)


def directories(root: Path, depth: int) -> Iterator[Path]:
    """`root` and the directories at most `depth` levels below it, following links, shallow ones first."""
    level = [root]
    for _ in range(depth):
        yield from level
        # A disk's lost+found cannot be read, and is no reason to stop.
        found = (entry for parent in level if os.access(parent, os.R_OK) for entry in os.scandir(parent))
        level = sorted(Path(entry) for entry in found if entry.is_dir() and not entry.name.startswith(_LITTER))
    yield from level


def normal_name(name: str) -> str:
    """macOS stores an accent apart from its letter, and editors store them together."""
    return unicodedata.normalize("NFC", name)


def files_by_stem(directory: Path, suffixes: Collection[str]) -> dict[str, Path]:
    """The directory's files with these lower-case suffixes. Two with one stem are ambiguous, and an error."""
    found: dict[str, Path] = {}
    for path in entries(directory):
        if path.suffix.lower() in suffixes and found.setdefault(normal_name(path.stem), path) != path:
            raise InputError(f"{path} and {found[normal_name(path.stem)].name} have the same name; keep one of them")
    return found


def merged_by_stem(folders: Iterable[Path], suffixes: Collection[str]) -> dict[str, Path]:
    """`files_by_stem` over archives that were unpacked apart. A file that several have is taken from the last."""
    return {stem: path for folder in folders for stem, path in files_by_stem(folder, suffixes).items()}


@contextlib.contextmanager
def locked(directory: epath.Path, *, wait: bool) -> Iterator[None]:
    """Creates and holds a directory. The system releases the lock when a process dies, so none goes stale."""
    with contextlib.ExitStack() as stack:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            if "://" not in os.fspath(directory):  # Buckets have no locks.
                stack.enter_context(filelock.FileLock(directory / LOCK, blocking=wait))
        except filelock.Timeout:
            raise InputError(f"{directory}: another run is using it; wait, or choose another directory") from None
        except OSError as error:
            raise InputError(f"{directory}: cannot write here: {error.strerror or error}") from error
        yield


def read_text(path: Path | epath.Path) -> str:
    """UTF-8 text, with or without a byte-order mark."""
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: is not UTF-8 text; save it as UTF-8") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error


def read_json(path: Path | epath.Path) -> Any:
    """The value in a JSON file."""
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}: is not valid JSON: {error}") from error


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[epath.Path]:
    """Another name to write under, which becomes `path` at the end, so that `path` is never seen half written."""
    if os.fspath(path).endswith("/"):
        raise InputError(f"{path}: names a directory; give a file")
    target = location(path)
    partial = target.parent / f".{uuid.uuid4().hex}.partial"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot write: {error.strerror or error}") from error


def write_whole(path: PathLike, content: bytes) -> None:
    """Writes all of `content`, or leaves `path` as it was."""
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_json(path: PathLike, value: Any) -> None:
    """Writes strict JSON."""
    write_whole(path, (json.dumps(value, indent=1, allow_nan=False) + "\n").encode())


def require_version(path: PathLike, found: object, newest: int) -> None:
    """Refuses a stored format that this release does not know."""
    if found not in range(1, newest + 1):
        raise InputError(f"{path}: has format version {found}, and this depthjax reads up to {newest}; upgrade it")


def digest(path: Path) -> str:
    """A file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
