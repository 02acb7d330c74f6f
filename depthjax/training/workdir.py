"""A run's checkpoints: always a sound one to go back to, and the best beside the latest."""

import contextlib
import logging
from typing import Any

from etils import epath

from depthjax.errors import InputError
from depthjax.storage import checkpoints
from depthjax.storage.description import BEST, LATEST

log = logging.getLogger(__name__)


def newest_sound(directory: epath.Path, names: list[str]) -> tuple[int, dict[str, Any], dict[str, Any]] | None:
    """The step, trees and manifest of the newest checkpoint that reads back. Newer ones are set aside."""
    damaged = []
    found = None
    for step in reversed(checkpoints.steps(directory)):
        try:
            found = step, *checkpoints.restore(directory, step, names)
            break
        except checkpoints.DamagedCheckpointError as error:
            damaged.append((step, error))
    if damaged and not found and directory.name == LATEST:
        raise InputError(f"{damaged[0][1]}. There is no earlier one; to start again, choose another --workdir.")
    for step, problem in damaged:
        log.warning(f"{problem}. It is now in {checkpoints.set_aside(directory, step)}.")
    return found


class Saver:
    """Keeps the latest few checkpoints, and the one that is best on validation."""

    def __init__(self, workdir: epath.Path, keep: int) -> None:
        best = newest_sound(workdir / BEST, ["variables"])
        self._best_step = best[0] if best else 0
        self._best_score: float = best[2]["abs_rel"] if best else float("inf")
        self._latest = checkpoints.Writer(workdir / LATEST, keep)
        self._best = checkpoints.Writer(workdir / BEST, 1)

    def save(self, step: int, trees: dict[str, Any], abs_rel: float | None) -> None:
        """Starts a checkpoint. `abs_rel` is the validation score at this step, if there is one."""
        # A resumed run may pass the best step again, and steps before it.
        if abs_rel is not None and abs_rel < self._best_score and step > self._best_step:
            self._best_step, self._best_score = step, abs_rel
            self._best.save(step, {"variables": trees["variables"]}, abs_rel=abs_rel)
            self._best.wait()  # Before the other, so that no kill can resume past a best step that was never saved.
        self._latest.save(step, trees)

    def close(self) -> None:
        """Finishes all saves."""
        with contextlib.closing(self._best):
            self._latest.close()
