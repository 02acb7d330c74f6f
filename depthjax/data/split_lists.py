"""Published split lists, which are not shipped: found on disk, or downloaded from a pinned commit."""

import dataclasses
import hashlib
from collections.abc import Iterable
from pathlib import Path

from depthjax import files
from depthjax.errors import InputError

_BTS = "https://raw.githubusercontent.com/cleinc/bts/5e3406b35d1497b2e55d2dd600524d1f4efacaed"


def fingerprint(listed: Iterable[object]) -> str:
    """Identifies a set of frames."""
    return hashlib.sha256("\n".join(sorted(set(map(str, listed)))).encode(errors="replace")).hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class PublishedList:
    """A file whose content is fixed by its checksum."""

    url: str
    sha256: str
    size: int
    splits: tuple[str, ...] = ()  # the `fingerprint` of each split in it, which does not depend on how it was saved

    @classmethod
    def of_bts(cls, path: str, sha256: str, size: int, *splits: str) -> "PublishedList":
        """A file in the repository of BTS (Lee et al., 2019), whose lists most later papers use."""
        return cls(f"{_BTS}/{path}", sha256, size, splits)

    def differs(self, listed: Iterable[object]) -> bool:
        """Whether a file of this name listed other frames than the published one does."""
        return fingerprint(listed) not in self.splits

    @property
    def name(self) -> str:
        """The file's name."""
        return self.url.rsplit("/", 1)[1]

    def find(self, root: Path) -> Path | None:
        """A file of this name in or near the top of `root`."""
        return next(
            (folder / self.name for folder in files.directories(root, 2) if (folder / self.name).is_file()), None
        )

    def locate(self, split_dir: Path | None, *near: Path) -> Path:
        """The list in `split_dir`, else `near` the data, else downloaded to the cache unless `split_dir` is given."""
        for root in (split_dir, *near):
            if root and root.is_dir() and (found := self.find(root)):
                return found
        if split_dir:
            raise InputError(f"{split_dir}: has no {self.name}; it is published at {self.url}")
        from depthjax.data.builder import download

        return download(self.url, self.sha256, self.size, files.cache_directory() / "downloads")


def read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """The line number and fields of each row that names a file, however it was separated, quoted or ended."""
    rows = []
    for number, line in enumerate(files.read_text(path).splitlines(), 1):
        fields = [field.lstrip("/") for field in line.translate(str.maketrans(',;"\\', "   /")).split()]
        if any("/" in field for field in fields):  # Others are blank, a title or a header.
            rows.append((number, fields))
    if not rows:
        raise InputError(f"{path}: lists no files")
    return rows
