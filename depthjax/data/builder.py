"""The one TFDS builder, which turns any reader's frames into shards. `prepared` describes the format."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from etils import epath
from tqdm import tqdm

from depthjax import files, images
from depthjax.data import prepared
from depthjax.data.examples import load_image, load_truth, load_view_image
from depthjax.data.frames import Asset, Dataset, Frame, Split
from depthjax.errors import InputError
from depthjax.lazy_tensorflow import tensorflow
from depthjax.threads import ordered_map

_FRAMES_PER_SHARD = 1024
Record = tuple[str, dict[str, bytes]]  # a name, and assets by key


def _image_bytes(asset: Asset, pixels: np.ndarray) -> bytes:
    return Path(asset.origin).read_bytes() if asset.is_image_file else images.encode(pixels)


def _assets(frame: Frame) -> tuple[dict[str, bytes], bool]:
    """The assets, and whether a truth is empty. All is decoded, so a bad file stops `prepare`, not a training run."""
    image, empty = load_image(frame), False
    assets = {"image": _image_bytes(frame.image, image)}
    for kind, truth in frame.truths.items():
        depth = load_truth(frame, truth, image)
        assets[f"truth/{kind}"], empty = prepared.encode_depth(depth), empty or not depth.any()
    for kind, view in frame.views.items():
        assets[f"view/{kind}"] = _image_bytes(view.image, load_view_image(frame, view.image, image))
    return assets, empty


class _RecordWriter(tfds.core.writer.ExampleWriter):
    """TFDS's writer groups and compresses records for sequential reads; these are compressed, and read at random."""

    def write(self, path: epath.PathLike, examples: Iterator[tuple[Any, bytes]]) -> None:
        from array_record.python.array_record_module import ArrayRecordWriter

        with contextlib.closing(ArrayRecordWriter(str(path), "group_size:1,uncompressed,max_parallelism:1")) as writer:
            for _, record in examples:
                writer.write(record)


class _LocalInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """Ours are not in TFDS's catalogue, and its lookup leaves a temporary directory behind."""


class DepthBuilder(tfds.core.ShardBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Writes the record of each item in order, shard by shard."""

    VERSION = tfds.core.Version(prepared.TFDS_VERSION)

    def __init__(
        self,
        name: str,
        splits: Mapping[str, Sequence[Any]],
        record: Callable[[Any], Record],
        progress: tqdm,
        data_dir: epath.Path,
    ) -> None:
        self.name, self._splits, self._record, self._progress = name, splits, record, progress
        super().__init__(data_dir=data_dir, file_format="array_record")

    def _info(self) -> tfds.core.DatasetInfo:
        assets = tfds.features.Sequence({"key": tfds.features.Text(), "content": np.str_})
        return _LocalInfo(
            builder=self,
            description=f"{self.name}, prepared by depthjax. Cameras and poses are in {prepared.INDEX}.",
            features=tfds.features.FeaturesDict({"name": tfds.features.Text(), "assets": assets}),
            disable_shuffling=True,
        )

    def _example_writer(self) -> _RecordWriter:
        return _RecordWriter(self.info.file_format)

    def _shard(self, items: Sequence[Any]) -> Iterator[tuple[int, dict[str, Any]]]:
        for key, (name, assets) in enumerate(ordered_map(self._record, items)):
            record = {
                "name": name.encode(errors="replace"),
                "assets": {"key": list(assets), "content": list(assets.values())},
            }
            yield key, record
            # TFDS holds on to every example of a shard in order to count them.
            record.clear()
            self._progress.update()

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Any]]:
        return {
            name: [
                functools.partial(self._shard, items[start : start + _FRAMES_PER_SHARD])
                for start in range(0, len(items), _FRAMES_PER_SHARD)
            ]
            for name, items in self._splits.items()
        }


def write_once(
    target: epath.Path,
    name: str,
    splits: Mapping[str, Sequence[Any]],
    record: Callable[[Any], Record],
    index: Callable[[dict[str, list[str]]], dict[str, Any]],
) -> None:
    """Writes the `record` of each item, and beside them the `index` of each split's shards, unless `target` exists.

    It builds in a hidden directory and renames that last, so nothing half written can be taken for whole.
    """
    if target.exists():
        if not (target / prepared.INDEX).exists():
            raise InputError(f"{target}: has no {prepared.INDEX}; remove the directory, and it is made again")
        return
    tensorflow()
    staging = target.parent / ".incomplete"
    # TFDS allows few characters in a split's name, and a user's folder may have any.
    keys = {split: split if split.isascii() and split.isalpha() else f"split{i}" for i, split in enumerate(splits)}
    present = {keys[split]: items for split, items in splits.items() if items}
    with files.locked(target.parent, wait=True):
        if target.exists():  # Another process has written it meanwhile.
            return
        staging.rmtree(missing_ok=True)  # What a killed run left.
        try:
            with tqdm(desc="preparing", total=sum(map(len, present.values())), unit="frame", disable=None) as progress:
                builder = DepthBuilder(name, present, record, progress, staging)
                with contextlib.redirect_stdout(None):  # TFDS announces the staging directory.
                    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
            shards: dict[str, list[str]] = {
                split: builder.info.splits[key].filenames if key in present else [] for split, key in keys.items()
            }
            files.write_json(builder.data_path / prepared.INDEX, index(shards))
            builder.data_path.rename(target)
        except (OSError, RuntimeError) as error:  # ArrayRecord reports a full disk as a RuntimeError.
            raise InputError(f"{target}: cannot write the prepared dataset: {error}") from error
        finally:
            staging.rmtree(missing_ok=True)


def _with_views(split: Split, views: Collection[str]) -> Split:
    frames = [dataclasses.replace(f, views={k: v for k, v in f.views.items() if k in views}) for f in split.frames]
    return dataclasses.replace(split, frames=frames)


def _modified(path: Path) -> tuple[int, ...]:
    return (status := path.stat()).st_size, status.st_mtime_ns


def stamps(
    datasets: Sequence[Dataset], frames: Sequence[Frame], stamp: Callable[[Path], tuple[int, ...]] = _modified
) -> list[Any]:
    """JSON values that change with how the frames are read, and with the `stamp` of any file that they need."""
    origins = [*(s for d in datasets for s in d.settings), *(a.origin for frame in frames for a in frame.assets())]
    seen = [(str(o), *stamp(o)) if isinstance(o, Path) else o for o in origins]
    return [seen, [prepared.describe(frame) for frame in frames]]


def _fingerprint(dataset: Dataset, splits: Mapping[str, Split]) -> str:
    frames = [frame for split in splits.values() for frame in split.frames]
    counts = {name: (len(split.frames), split.expected) for name, split in splits.items()}
    return hashlib.sha256(json.dumps([counts, *stamps([dataset], frames)]).encode()).hexdigest()


def _write(dataset: Dataset, splits: Mapping[str, Split], fingerprint: str, target: epath.Path) -> None:
    empty: set[int] = set()  # by identity, as two splits may use one name

    def record(frame: Frame) -> Record:
        assets, is_empty = _assets(frame)
        if is_empty:
            empty.add(id(frame))
        return frame.name, assets

    def index(shards: dict[str, list[str]]) -> dict[str, Any]:
        stored = {
            name: {
                "expected": split.expected,
                "advice": split.advice,
                "own_list": split.own_list,
                "empty": [frame.name for frame in split.frames if id(frame) in empty],
                "shards": shards[name],
                "frames": [prepared.describe(frame) for frame in split.frames],
            }
            for name, split in splits.items()
        }
        heading = {"format_version": prepared.FORMAT_VERSION, "dataset": dataset.name, "fingerprint": fingerprint}
        # The fingerprint sees only sizes and times, so it can stay the same when corrected files are prepared again.
        return heading | {"id": uuid.uuid4().hex, "truth_types": dataset.truth_types, "splits": stored}

    write_once(target, dataset.name, {name: split.frames for name, split in splits.items()}, record, index)


def prepare(
    dataset: Dataset,
    data_dir: files.PathLike | None = None,
    *,
    views: Collection[str] = ("right",),
) -> Dataset:
    """Writes `dataset` as TFDS shards, unless that is already done, and opens the result.

    Args:
      dataset: as a reader lists it.
      data_dir: a TFDS data directory. By default one in the cache, named after the source's files.
      views: the second views to store.
    """
    if dataset.prepared:
        raise InputError(f"{dataset.source}: is prepared already")
    splits = {name: _with_views(split(), views) for name, split in dataset.splits.items()}
    if not any(split.frames for split in splits.values()):
        dataset.split(next(iter(splits)))  # Raises, and says what is missing.
    fingerprint = _fingerprint(dataset, splits)
    root = files.location(data_dir or files.cache_directory() / "datasets" / fingerprint[:16])
    target = root / dataset.name / prepared.TFDS_VERSION
    if data_dir and Path(dataset.source).expanduser().resolve() in Path(target).resolve().parents:
        raise InputError(f"{data_dir}: would write inside the source {dataset.source}; choose another --data-dir")
    _write(dataset, splits, fingerprint, target)
    if files.read_json(target / prepared.INDEX).get("fingerprint") != fingerprint:
        raise InputError(
            f"{target}: was prepared from other files, or with other --views; remove it, or choose another --data-dir"
        )
    return prepared.read(target, dataset.name)


def download(url: str, sha256: str, size: int, directory: Path) -> Path:
    """Fetches a file through the TFDS download manager, which checks the checksum and keeps the file."""
    info = tfds.download.checksums.UrlInfo(
        size=tfds.core.utils.Size(size), checksum=sha256, filename=url.split("/")[-1]
    )
    try:
        manager = tfds.download.DownloadManager(
            download_dir=directory, url_infos={url: info}, force_checksums_validation=True
        )
        return Path(manager.download(url))
    except (OSError, tfds.download.DownloadError, tfds.download.download_manager.NonMatchingChecksumError) as error:
        raise InputError(
            f"cannot download {url} ({error}). Put it in a directory and give that as --split-dir."
        ) from error
