"""What a case's own process runs. Imports are local, so that it loads one framework only."""

import os
from typing import Any, NamedTuple

from experiments.benchmark.cases import Case, Limits
from experiments.benchmark.timing import Figures, Ready

_ready = Ready({})  # This process's case, between its turns.


class Training(NamedTuple):
    """What the pipeline and the commands are given."""

    source: str | None
    steps: int
    options: dict[str, Any]


def machine() -> dict[str, Any]:
    """The device and the library versions."""
    import jax

    from depthjax.training.plan import environment

    return environment() | {"platform": jax.default_backend(), "cores": len(os.sched_getaffinity(0))}


def _built(case: Case, limits: Limits, training: Training) -> Ready:
    if case.in_pytorch:
        from experiments.benchmark import peers

        return peers.prepare(case, limits)
    if case.task == "pipeline":
        from experiments.benchmark import pipeline

        return pipeline.prepare(case, limits, training.source)
    if case.task == "call":
        from experiments.benchmark import calls

        return calls.prepare(case, limits, training.source)
    if case.task == "command":
        from experiments.benchmark import commands

        return commands.prepare(case, limits, *training)
    from experiments.benchmark import programs

    return programs.prepare(case, limits)


def prepare(case: Case, limits: Limits, training: Training, cache: str, *, shared: bool = False) -> Figures:
    """Builds and compiles the case, and returns the figures that need no timing."""
    global _ready
    os.environ["DEPTHJAX_CACHE"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    if shared:  # Or the first process would take three quarters of a GPU's memory.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    _ready = _built(case, limits, training)
    return _ready.figures


def turn() -> Figures:
    """Times the prepared case, unless it is too large to run."""
    return _ready.turn() if _ready.turn else {}
