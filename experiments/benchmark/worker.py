"""What a case's own process runs. Imports are local, so that it loads one framework only."""

import os
from typing import Any, NamedTuple

from experiments.benchmark.cases import Case, Limits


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


def measure(case: Case, limits: Limits, training: Training, cache: str) -> dict[str, Any]:
    """The case's figures."""
    os.environ["DEPTHJAX_CACHE"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    if case.is_peer:
        from experiments.benchmark import peers

        return peers.measure(case, limits)
    if case.task == "pipeline":
        from experiments.benchmark import pipeline

        return pipeline.measure(case, limits, training.source)
    if case.task == "call":
        from experiments.benchmark import calls

        return calls.measure(case, limits, training.source)
    if case.task == "command":
        from experiments.benchmark import commands

        return commands.measure(case, limits, *training)
    from experiments.benchmark import programs

    return programs.measure(case, limits)
