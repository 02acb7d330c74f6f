"""Cases that are compared take turns, so that a machine whose speed drifts changes both sides of a ratio alike."""

import contextlib
import dataclasses
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from depthjax.threads import ordered_map
from experiments.benchmark import worker
from experiments.benchmark.cases import Case, Limits
from experiments.benchmark.timing import Figures, summary

FEWEST, MOST = 3, 7  # rounds
_PATIENCE_S = 30.0  # No round beyond the fewest starts later than this.


def new_process() -> ProcessPoolExecutor:
    """One that has imported nothing, and keeps its state between calls."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


class _Runner:
    """A case in its own process, with an empty cache. A failure, such as running out of memory, loses no other case."""

    def __init__(self, case: Case, stack: contextlib.ExitStack) -> None:
        self._case, self._cache = case, stack.enter_context(tempfile.TemporaryDirectory())
        self._process = stack.enter_context(new_process())
        self._figures: Figures = {}
        self._turns: list[Figures] = []

    def _ask(self, function: Callable[..., Figures], *arguments: Any, **options: Any) -> Figures:
        try:
            return {} if "error" in self._figures else self._process.submit(function, *arguments, **options).result()
        except Exception as error:
            self._figures = {"error": repr(error)[-500:]}
            self._process.shutdown()
            return {}

    def prepare(self, limits: Limits, training: worker.Training, *, compared: bool, together: bool) -> None:
        if compared:
            limits = dataclasses.replace(limits, seconds=limits.seconds / FEWEST, calls=1)
        if figures := self._ask(worker.prepare, self._case, limits, training, self._cache, shared=compared or together):
            self._figures = figures | ({"compiled_together": True} if together else {})

    def turn(self) -> None:
        if figures := self._ask(worker.turn):
            self._turns.append(figures)

    def result(self) -> Figures:
        return self._figures if "error" in self._figures else self._figures | summary(self._turns)


def measure(
    groups: Sequence[Sequence[Case]], limits: Limits, training: worker.Training
) -> Iterator[dict[str, Figures]]:
    """Each group's figures, by name. Several groups are compiled all at once, but only one case is timed at a time."""
    together = len(groups) > 1
    with contextlib.ExitStack() as stack:
        runners = {case: _Runner(case, stack) for group in groups for case in group}
        compared = {case for group in groups if len(group) > 1 for case in group}

        def prepare(case: Case) -> None:
            runners[case].prepare(limits, training, compared=case in compared, together=together)

        list(ordered_map(prepare, runners, len(runners) if together else 1))
        for group in groups:
            began = time.monotonic()
            for number in range(MOST if len(group) > 1 else 1):
                if number < FEWEST or time.monotonic() - began < _PATIENCE_S:
                    for case in group:
                        runners[case].turn()
            yield {str(case): runners[case].result() for case in group}
