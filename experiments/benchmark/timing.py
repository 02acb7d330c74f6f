"""One way to time a call and to read memory, for depthjax and its peers alike."""

import re
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

_FEWEST, _MOST = 3, 1000


def timed(call: Callable[[], object], seconds: float) -> dict[str, float]:
    """The quartiles of calls over about `seconds`, after one that is left out. `call` must wait for its result."""
    call()
    times: list[float] = []
    while len(times) < _FEWEST or (sum(times) < seconds and len(times) < _MOST):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    quartiles = 1000 * np.quantile(times, (0.25, 0.5, 0.75))
    return {"calls": len(times), **dict(zip(("q1_ms", "median_ms", "q3_ms"), quartiles.tolist(), strict=True))}


def process_peak_mib() -> float:
    """This process's largest resident size. Unlike `getrusage`, Linux does not start it at the parent's."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
