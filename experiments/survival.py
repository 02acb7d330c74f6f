"""The long checks of training and preparation on CPU: kills, device counts, and memory."""

import argparse
import itertools
import json
import os
import random
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from depthjax import files, images
from depthjax.storage import checkpoints
from depthjax.storage.description import LATEST
from depthjax.training.plan import environment
from experiments.processes import finish, kill_once, latest_step, measured, start, start_hosts

# A model that compiles in a second, so that the time goes to what is being checked.
_TRAIN = ["train", "--config", "examples/small_net_config.py", "--data", "synthetic:size=64x192,train=40"]


def _final_arrays(workdir: Path) -> list[np.ndarray]:
    directory = files.location(workdir) / LATEST
    trees, _ = checkpoints.restore(directory, latest_step(workdir), ["variables", "optimizer"])
    return jax.tree.leaves(trees)


def kills(root: Path, count: int) -> dict[str, Any]:
    """Whether a run that is killed `count` times, half of them aimed at a save, ends where an unbroken one does."""
    arguments = [
        *_TRAIN,
        f"--config.num_steps={60 * count}",
        "--config.checkpoint_every=20",
        "--config.tensorboard=False",
    ]
    finish(start([*arguments, "--workdir", root / "unbroken"]))
    results = {}
    for seed, pipeline in enumerate(("memory", "tfds")):
        command, workdir, rng = [*arguments, f"--config.pipeline={pipeline}"], root / pipeline, random.Random(seed)
        cut = sum(kill_once(command, workdir, rng, during_save=i % 2 == 0, within_s=0.3) for i in range(count))
        finish(start([*command, "--workdir", workdir]))
        pairs = zip(_final_arrays(workdir), _final_arrays(root / "unbroken"), strict=True)
        identical = all(a.tobytes() == b.tobytes() for a, b in pairs)
        results[pipeline] = {"kills": count, "saves_cut_short": cut, "identical": identical}
    return results


def agreement(root: Path, steps: int) -> dict[str, Any]:
    """How far V2Depth on four devices, of one host or two, is from one device. Sky makes the valid counts unequal."""
    settings = f"num_steps={steps}", "optimizer.learning_rate=3e-4", "tensorboard=False", "log_every=1"
    arguments = ["train", "--config", "v2depth_demo", "--data", "synthetic:size=64x192,train=8"]
    arguments += [f"--config.{setting}" for setting in settings]

    def losses(workdir: Path) -> np.ndarray:
        return np.array([json.loads(line)["loss"] for line in (workdir / "metrics.jsonl").read_text().splitlines()])

    finish(start([*arguments, "--workdir", reference := root / "one"]))
    results = {}
    for parallel, hosts in itertools.product(("pmap", "jit"), (1, 2)):
        command = [*arguments, f"--config.parallel={parallel}", "--workdir", workdir := root / f"{parallel}{hosts}"]
        for process in start_hosts(command, 2, 2) if hosts == 2 else [start(command, 4)]:
            finish(process)
        pairs = zip(_final_arrays(workdir), _final_arrays(reference), strict=True)
        results[f"{parallel}, {hosts} x {4 // hosts} devices"] = {
            "largest_difference_in_state": max(float(np.abs(a - b).max()) for a, b in pairs),
            "largest_relative_difference_in_loss": float(np.abs(losses(workdir) / losses(reference) - 1).max()),
        }
    return results


def _resident_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def memory(root: Path, steps: int) -> dict[str, Any]:
    """Resident memory and the count of compilations at each tenth of a run that logs, validates and saves."""
    every = [f"--config.{key}={steps // 10}" for key in ("checkpoint_every", "validation.every")]
    arguments = [
        *_TRAIN,
        "--workdir",
        root / "memory_run",
        f"--config.num_steps={steps}",
        "--config.pipeline=tfds",
        *every,
    ]
    process = start(arguments, prelude="import jax; jax.config.update('jax_log_compiles', True)")
    resident, compilations, compiled = [], [], 0
    for line in process.stdout or ():
        compiled += "Compiling" in line
        if ": validation" in line:
            resident.append(round(_resident_mib(process.pid)))
            compilations.append(compiled)
    finish(process)
    return {"steps": steps, "resident_mib": resident, "compilations": compilations}


def preparation(root: Path, frames: int) -> dict[str, Any]:
    """Time and peak memory of `prepare`, for a folder of KITTI-sized stereo frames and one ten times as large."""
    rng = np.random.default_rng(0)
    (root / "image.jpg").write_bytes(images.encode(rng.integers(0, 64, (375, 1242, 3), np.uint8), "JPEG"))
    depth = rng.integers(500, 20_000, (375, 1242)) * (rng.random((375, 1242)) < 0.05)
    (root / "depth.png").write_bytes(images.encode(depth.astype(np.uint16)))
    results = {}
    for count in (1, frames, 10 * frames):
        split = root / f"source{count}" / "train"
        for part, file in (("left", "image.jpg"), ("right", "image.jpg"), ("depth", "depth.png")):
            (split / part).mkdir(parents=True)
            for index in range(count):
                (split / part / f"{index}{Path(file).suffix}").symlink_to(root / file)
        (split / "cameras.csv").write_text("name,fx,fy,cx,cy,baseline_m,depth_scale\n*,720,720,620,187,0.54,256\n")
        results[count] = measured(["prepare", "folder", split.parent, "--data-dir", root / "prepared"])
        shutil.rmtree(root / "prepared")
    return results


def main(argv: Sequence[str] | None = None) -> None:
    """The command. It needs Linux."""
    checks = {
        "kills": (kills, 20),
        "agreement": (agreement, 3),
        "memory": (memory, 2000),
        "preparation": (preparation, 300),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--out", type=Path, default=Path("experiments/results"))
    args = parser.parse_args(argv)
    check, size = checks[args.check]
    with tempfile.TemporaryDirectory() as root:
        print(result := check(Path(root), size))
    files.write_json(args.out / f"{args.check}.json", {"result": result, "environment": environment()})
    if args.check == "kills" and not all(run["identical"] for run in result.values()):
        raise SystemExit("a killed run ended somewhere else")


if __name__ == "__main__":
    main()
