"""Reading a trained model from wherever it is stored."""

from typing import Any

from depthjax import files
from depthjax.errors import InputError
from depthjax.storage import checkpoints
from depthjax.storage.description import Description


def read(source: files.PathLike, *, best: bool = False) -> tuple[Description, dict[str, Any]]:
    """The description and Flax variables of a run's latest or best checkpoint."""
    description = Description.of_run(source)
    directory = files.location(source) / (checkpoints.BEST if best else checkpoints.LATEST)
    if not (steps := checkpoints.steps(directory)):
        cause = "no best checkpoint, which needs validation frames" if best else "no checkpoint yet"
        raise InputError(f"{source}: has {cause}")
    return description, checkpoints.restore(directory, steps[-1], ["variables"])[0]["variables"]
