"""Orbax checkpoints of host arrays. They name no device, so any number of devices can resume from them.

A checkpoint holds named trees ("variables", and "optimizer" in all but the best) and a `manifest` with the format
version and a checksum of each tree.
"""

import contextlib
import glob
import itertools
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from depthjax import files
from depthjax.errors import InputError
from depthjax.storage.checksums import checksum

FORMAT_VERSION = 1


class DamagedCheckpointError(InputError):
    """A checkpoint does not read back as it was written."""


def _this_process_only() -> ocp.options.MultiprocessingOptions:
    """One host does all the reading and writing, so the others need not share its disk."""
    index = jax.process_index()
    return ocp.options.MultiprocessingOptions(primary_host=index, active_processes={index})


def _registry(directory: epath.Path) -> ocp.handlers.DefaultCheckpointHandlerRegistry:
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    # Orbax finds OCDBT's parts by a pattern that includes the directory, and saves an unreadable checkpoint if brackets
    # in that name make it miss them. It reads either layout.
    literal = glob.escape(os.fspath(directory)) == os.fspath(directory)
    trees = ocp.PyTreeCheckpointHandler(use_ocdbt=literal, multiprocessing_options=_this_process_only())
    manifest = ocp.JsonCheckpointHandler(multiprocessing_options=_this_process_only())
    for args in (ocp.args.PyTreeSave, ocp.args.PyTreeRestore):
        registry.add(None, args, trees)
    for json_args in (ocp.args.JsonSave, ocp.args.JsonRestore):
        registry.add("manifest", json_args, manifest)
    return registry


def steps(directory: epath.Path) -> list[int]:
    """The steps that were saved to the end, oldest first."""
    return sorted(ocp.utils.checkpoint_steps(directory)) if directory.exists() else []


def restore(directory: epath.Path, step: int, names: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The named trees, as nested dictionaries of NumPy arrays, and the manifest. It writes nothing."""
    path = directory / str(step)
    handler = ocp.CompositeCheckpointHandler(handler_registry=_registry(directory))
    try:
        manifest = files.read_json(path / "manifest" / "metadata")
    except InputError as error:
        raise DamagedCheckpointError(f"{path}: the checkpoint is damaged: {error}") from error
    files.require_version(path, manifest.get("format_version"), FORMAT_VERSION)
    try:
        restored = handler.restore(path, ocp.args.Composite(**{name: ocp.args.PyTreeRestore() for name in names}))
    except PermissionError:
        raise
    except Exception as error:  # Orbax and TensorStore report damage with many types, plain Exception included.
        raise DamagedCheckpointError(f"{path}: the checkpoint is damaged: {str(error)[:200]}") from error
    trees = {name: restored[name] for name in names}
    if any(checksum(tree) != manifest["checksums"][name] for name, tree in trees.items()):
        raise DamagedCheckpointError(f"{path}: the checkpoint is damaged: its checksum does not match")
    return trees, manifest


def set_aside(directory: epath.Path, step: int) -> epath.Path:
    """Moves a checkpoint to where nothing reads or deletes it."""
    targets = (directory.parent / "damaged" / f"{directory.name}-{step}-{copy}" for copy in itertools.count())
    target = next(target for target in targets if not target.exists())
    target.parent.mkdir(exist_ok=True)
    (directory / str(step)).rename(target)
    return target


class Writer:
    """Saves in the background, and deletes an old checkpoint only when a new one is whole."""

    def __init__(self, directory: epath.Path, keep: int) -> None:
        self._directory = directory
        directory.mkdir(parents=True, exist_ok=True)
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep, create=False, cleanup_tmp_directories=True, multiprocessing_options=_this_process_only()
        )
        self._manager = ocp.CheckpointManager(directory, options=options, handler_registry=_registry(directory))

    @contextlib.contextmanager
    def _failures_explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # As in `restore`.
            cause = "no space left on the device" if "No space left" in str(error) else str(error)[:300]
            raise InputError(
                f"{self._directory}: cannot save a checkpoint: {cause}. Earlier ones are intact."
            ) from error

    def save(self, step: int, trees: Mapping[str, Any], **notes: Any) -> None:
        """Starts to save `trees` of NumPy arrays, with `notes` in the manifest."""
        checksums = {name: checksum(tree) for name, tree in trees.items()}
        manifest = ocp.args.JsonSave({"format_version": FORMAT_VERSION, "checksums": checksums, **notes})
        items = {name: ocp.args.PyTreeSave(tree) for name, tree in trees.items()}
        with self._failures_explained():
            self._manager.save(step, args=ocp.args.Composite(manifest=manifest, **items), force=True)

    def wait(self) -> None:
        """Returns when the last save is on disk."""
        with self._failures_explained():
            self._manager.wait_until_finished()

    def close(self) -> None:
        """Finishes the last save."""
        with self._failures_explained():
            self._manager.close()
