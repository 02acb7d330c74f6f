"""A trained model's two stored forms: a run's directory, and one safetensors file with its description inside."""

import dataclasses
import json
import os
from pathlib import PurePath
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util

from depthjax import files
from depthjax.errors import InputError
from depthjax.models import registry
from depthjax.storage.description import BEST, FILE, LATEST, LOG, Description

_KEY = "depthjax"
_SLASH = "%2F"  # Stands for one inside a name, as those of Flax's WeightNorm have.


def to_safetensors(description: Description, variables: dict[str, Any]) -> bytes:
    """The file's bytes. It is meant to be shared, so it keeps the model's settings and none of the run's paths."""
    model = description.model | {"name": registry.without_directory(description.model["name"])}
    config = {key: value for key, value in description.config.items() if key not in ("init_from", "backbone_weights")}
    data = {key: value for key, value in config["data"].items() if key not in ("sources", "split_dir")}
    config |= {"data": data, "model": config["model"] | {"name": model["name"]}}
    stored = dataclasses.replace(description, config=config, model=model).to_json()
    flat = {
        "/".join(name.replace("/", _SLASH) for name in path): np.asarray(x, order="C")
        for path, x in traverse_util.flatten_dict(variables).items()
    }
    return safetensors.numpy.save(flat, {_KEY: json.dumps(stored)})


def _read_file(path: files.PathLike) -> tuple[Description, dict[str, Any]]:
    try:
        with safetensors.safe_open(files.location(path), "numpy") as file:
            if _KEY not in (file.metadata() or {}):
                raise InputError(f"{path}: is a safetensors file, but not one from depthjax export")
            description = Description.from_json(json.loads(file.metadata()[_KEY]), path)
            flat = {name: file.get_tensor(name) for name in file.offset_keys()}
    except (OSError, safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise InputError(f"{path}: is neither a run's directory nor a readable safetensors file: {error}") from error
    paths = {tuple(name.replace(_SLASH, "/") for name in key.split("/")): x for key, x in flat.items()}
    return description, traverse_util.unflatten_dict(paths)


def _is_run(directory: PurePath) -> bool:
    try:
        return bool(Description.of_run(directory))
    except InputError:
        return False


def require_apart(source: files.PathLike | None, out: files.PathLike) -> None:
    """Refuses an output that would replace the model that it is made from, or a part of any run."""
    target = PurePath(os.path.realpath(files.location(out)))
    model = source and PurePath(os.path.realpath(files.location(source)))
    runs = (path.parent for path in (target, *target.parents) if path.name in (FILE, LOG, LATEST, BEST))
    owner = source if target == model else next((run for run in runs if run == model or _is_run(run)), None)
    if owner:
        raise InputError(f"{out}: belongs to the model {owner}; choose another name")


def read(source: files.PathLike, *, best: bool = False) -> tuple[Description, dict[str, Any]]:
    """The description and Flax variables of an exported file, or of a run's latest or best checkpoint."""
    path = files.location(source)
    if path.exists() and not path.is_dir():
        if best:
            raise InputError(f"{source}: a file has one set of weights, so there is no best; export with --best")
        return _read_file(source)
    description = Description.of_run(source)
    from depthjax.storage import checkpoints  # Orbax takes half a second to import, and a file does not need it.

    directory = path / (BEST if best else LATEST)
    if not (steps := checkpoints.steps(directory)):
        cause = "no best checkpoint, which needs validation frames" if best else "no checkpoint yet"
        raise InputError(f"{source}: has {cause}")
    return description, checkpoints.restore(directory, steps[-1], ["variables"])[0]["variables"]
