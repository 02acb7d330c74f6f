"""The commands as users call them, from start to exit, with `v2depth_fast` on files of the case's size."""

import functools
import os
import shutil
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from depthjax.storage import weights
from experiments.benchmark import inputs, programs
from experiments.benchmark.cases import FIRST_STEP, SIZES, Case, Limits
from experiments.benchmark.timing import Figures, Ready
from experiments.processes import measured
from experiments.runs import log_entries

MODEL = "v2depth_fast"
_run = functools.partial(measured, devices=None)


def _cold_and_warm(out: Path, *arguments: object, logged: Callable[[], Figures] = dict) -> Ready:
    """Runs a command that writes `out`, with an empty cache. Each turn runs it again, with what that left there."""

    def turn() -> Figures:
        shutil.rmtree(out, ignore_errors=True)
        return _run(arguments) | logged()

    return Ready({"cold_s": _run(arguments)["seconds"]}, turn)


def _training(case: Case, data: Path, run: Path, steps: int, options: dict[str, Any]) -> Ready:
    """The rate is over the middle half of the run, which has two log entries and a checkpoint."""
    name, steps = ("v2depth_kitti", 1) if case == FIRST_STEP else (MODEL, steps)
    settings = {"data.image_size": case.size, "batch_size": case.batch, "backbone_weights": "", "num_steps": steps}
    settings |= {"log_every": max(steps // 4, 1), "checkpoint_every": max(steps // 2, 1), "validation.every": steps}
    changes = (f"--config.{key}={value}" for key, value in (settings | options).items())

    def logged() -> Figures:
        rates = [entry["images_per_second"] for entry in log_entries(run)[1:3]]
        return {"steps": steps} | ({"images_per_second": statistics.harmonic_mean(rates)} if rates else {})

    arguments = "train", "--config", name, "--data", f"folder:{data}", "--workdir", run, *changes
    return _cold_and_warm(run, *arguments, logged=logged)


def prepare(case: Case, limits: Limits, source: str | None, steps: int, options: dict[str, Any]) -> Ready:
    """`seconds` is with a warm cache, and `cold_s` with an empty one."""
    jax.config.update("jax_platforms", "cpu")  # The accelerator is for the command.
    work, size = Path(os.environ["DEPTHJAX_CACHE"]), case.size if case.size in SIZES else SIZES[1]
    data, out, model = inputs.folder(limits.scratch, source, size), work / "out", work / "model.safetensors"
    if case.subject in ("train", FIRST_STEP.subject):
        return _training(case, data, out, steps, options)
    if case.subject == "prepare":
        return Ready({}, lambda: _run(["prepare", "folder", data, "--data-dir", out]))
    plan = programs.plan_of(MODEL, size, 1)
    model.write_bytes(weights.to_safetensors(plan.description, programs.random_state(plan).variables))
    if case.subject == "eval":
        return _cold_and_warm(out, "eval", "--model", model, "--data", f"folder:{data}", "--protocol", "plain")
    write = inputs.video if case.subject == "video" else inputs.photos
    return _cold_and_warm(out, "predict", "--model", model, write(work, source, case.size, case.batch), "--out", out)
