"""One way to time a call and to read memory, for depthjax and its peers alike."""

import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Figures = dict[str, Any]
_MOST_CALLS = 1000


class Ready(NamedTuple):
    """A case that has been built and compiled."""

    figures: Figures
    turn: Callable[[], Figures] | None = None  # times it once more, and leaves nothing running


def timed(call: Callable[[], object], seconds: float, fewest: int = 3) -> Figures:
    """Calls for about `seconds`, after one call that is left out. `call` must wait for its result."""
    call()
    times: list[float] = []
    while len(times) < fewest or (sum(times) < 1000 * seconds and len(times) < _MOST_CALLS):
        began = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - began))
    return {"times_ms": times, "median_ms": statistics.median(times)}


def summary(turns: list[Figures]) -> Figures:
    """The quartiles of all the turns' calls, each other figure's median, and the turns' own speeds."""
    if not turns:
        return {}
    figures = {name: statistics.median_low(turn[name] for turn in turns) for name in turns[0] if name != "times_ms"}
    if times := [ms for turn in turns for ms in turn.get("times_ms", ())]:
        quartiles = np.quantile(times, (0.25, 0.5, 0.75)).tolist()
        figures |= {"calls": len(times), **dict(zip(("q1_ms", "median_ms", "q3_ms"), quartiles, strict=True))}
    speeds = [{name: turn[name] for name in ("median_ms", "images_per_second") if name in turn} for turn in turns]
    return figures | ({"turns": speeds} if len(turns) > 1 else {})


def process_peak_mib() -> float:
    """This process's largest resident size. Unlike `getrusage`, Linux does not start it at the parent's."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
