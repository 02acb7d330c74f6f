"""The commands as users call them, from start to exit, with `v2depth_fast` on PNG files of the case's size."""

import json
import os
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np

from experiments.benchmark import inputs
from experiments.benchmark.cases import FIRST_STEP, Case, Limits
from experiments.processes import finish, start

MODEL = "v2depth_fast"
_ON_EXIT = (
    "import atexit; from experiments.benchmark.timing import process_peak_mib as p; atexit.register(lambda: print(p()))"
)


def _run(*arguments: object) -> dict[str, float]:
    began = time.perf_counter()
    output = finish(start(arguments, devices=None, prelude=_ON_EXIT))
    return {"seconds": time.perf_counter() - began, "peak_mib": float(output.split()[-1])}


def _train(case: Case, data: Path, workdir: Path, steps: int, options: dict[str, Any]) -> dict[str, float]:
    shutil.rmtree(workdir, ignore_errors=True)
    settings = {"data.image_size": case.size, "batch_size": case.batch, "backbone_weights": "", "num_steps": steps}
    changes = (f"--config.{key}={value}" for key, value in (settings | options).items())
    name = "v2depth_kitti" if case == FIRST_STEP else MODEL
    return _run("train", "--config", name, "--data", f"folder:{data}", "--workdir", workdir, *changes)


def _training(case: Case, data: Path, workdir: Path, steps: int, options: dict[str, Any]) -> dict[str, Any]:
    """A whole run, twice. The rate is the second's, over all that follows its first log entry."""
    options = options | {"log_every": max(steps // 4, 1)}
    cold, warm = (_train(case, data, workdir, steps, options) for _ in range(2))
    entries = [
        entry for line in (workdir / "metrics.jsonl").open() if "images_per_second" in (entry := json.loads(line))
    ]
    # The last entry is left out, as reading the queued steps makes it look faster.
    rates = [entry["images_per_second"] for entry in entries[1:-1] or entries]
    return warm | {
        "cold_s": cold["seconds"],
        "steps": steps,
        "images_per_second": float(1 / np.mean(1 / np.array(rates))),
    }


def measure(case: Case, limits: Limits, source: str | None, steps: int, options: dict[str, Any]) -> dict[str, Any]:
    """`seconds` is with a warm cache, and `cold_s` with an empty one. `eval` and `predict` use `train`'s run."""
    data = inputs.folder(limits.scratch, source, case.size)
    work, run = Path(os.environ["DEPTHJAX_CACHE"]), data.with_suffix(".run")
    if case.subject == "prepare":
        return _run("prepare", "folder", data, "--data-dir", work / "prepared") | {"frames": 2 * inputs.FRAMES}
    if case == FIRST_STEP:
        cold, warm = (_train(case, data, work / "run", 1, options | {"data.validation": False}) for _ in range(2))
        return warm | {"cold_s": cold["seconds"]}
    if case.subject == "train":
        return _training(case, data, run, steps, options)
    if not run.exists():
        _train(case, data, run, 1, options | {"batch_size": 1})
        shutil.rmtree(work)
    if case.subject == "eval":
        arguments = ["--data", f"folder:{data}", "--protocol", "plain"]
    else:
        arguments = [data / "test" / "left", "--out", work / "depth"]
    cold, warm = (_run(case.subject, "--model", run, *arguments) for _ in range(2))
    return warm | {"cold_s": cold["seconds"], "frames": inputs.FRAMES}
