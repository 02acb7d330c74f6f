"""Cases that are compared take turns, so that a machine whose speed drifts changes both sides of a ratio alike."""

import contextlib
import dataclasses
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from experiments.benchmark import worker
from experiments.benchmark.cases import Case, Limits
from experiments.benchmark.timing import Figures, summary

FEWEST, MOST = 3, 7  # rounds
_PATIENCE_S = 30.0  # No round beyond the fewest starts later than this.


def new_process() -> ProcessPoolExecutor:
    """One that has imported nothing, and keeps its state between calls."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def measure(group: Sequence[Case], limits: Limits, training: worker.Training) -> dict[str, Figures]:
    """Each case's figures, by name. Each has its own process and an empty cache, and only one works at a time."""
    shared = len(group) > 1
    if shared:
        limits = dataclasses.replace(limits, seconds=limits.seconds / FEWEST, calls=1)
    errors: dict[Case, Figures] = {}
    with contextlib.ExitStack() as stack:
        caches = {case: stack.enter_context(tempfile.TemporaryDirectory()) for case in group}
        processes = {case: stack.enter_context(new_process()) for case in group}

        def ask(case: Case, function: Callable[..., Figures], *arguments: Any, **options: Any) -> Figures:
            try:
                return {} if case in errors else processes[case].submit(function, *arguments, **options).result()
            except Exception as error:  # Running out of memory in one case must not lose the others.
                errors[case] = {"error": repr(error)[-500:]}
                processes[case].shutdown()
                return {}

        figures = {
            case: ask(case, worker.prepare, case, limits, training, caches[case], shared=shared) for case in group
        }
        rounds, began = [], time.monotonic()
        for number in range(MOST if shared else 1):
            if number < FEWEST or time.monotonic() - began < _PATIENCE_S:
                rounds.append({case: ask(case, worker.turn) for case in group})
    return {
        str(case): errors.get(case) or figures[case] | summary([turns[case] for turns in rounds if turns[case]])
        for case in group
    }
