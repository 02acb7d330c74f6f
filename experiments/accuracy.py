"""Trains the recommended configs and their references on a small KITTI and a small NYU, and writes one table.

Each run is scored once, at its last step, on the test split. With --held-out it is scored on scenes held out of the
training split instead, which is the only way to choose a setting. Run it again to continue.
"""

import argparse
import collections
import functools
import logging
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict

import depthjax
from depthjax import config, files
from depthjax.inference import DepthModel
from depthjax.training.plan import environment
from experiments.benchmark.timing import Figures
from experiments.runs import figures_of, log_entries, png, spread


class Benchmark(NamedTuple):
    """How a dataset is fed and scored."""

    size: tuple[int, int]
    tiny_size: tuple[int, int]
    batch_size: int
    protocol: str
    median_scaling: bool


BENCHMARKS = {
    "kitti": Benchmark((320, 960), (64, 192), 4, "kitti_bts", False),
    "nyu": Benchmark((240, 320), (96, 128), 8, "plain", True),
}
_TINY_STEPS = {"resnet18": 400, "dinov2": 250}
_MOST_STEP_SECONDS = 180  # of a full-size run, on an H100
_STEREO = {"data.truth_type": "none", "loss.photometric": 1.0}
_HEAD = {"model.stages": 0}
# The references' recipe: Adam at 3e-4, L1 on log depth, mirroring and colour.
_PLAIN = {"num_steps": 4000, "model.stages": 0, "model.features": 64, "model.hidden": 64}
_DEPTH_ANYTHING = {
    "model": "experiments.depth_anything:DepthAnything",
    "num_steps": 3000,
    "backbone_weights": "facebook/dinov2-small",
}
_PAPER_MODEL = ("shared_encoder", "features", "hidden", "ray_samples", "stages", "iterations", "attention_stride")
# By name: a config, and changes to it. The first four are the headline, in the order to measure them.
ROWS: dict[str, tuple[str, dict[str, Any]]] = {
    "v2depth_dino": ("v2depth_dino", {}),
    "v2depth_plus": ("v2depth_plus", {}),
    "pmpnet_plus": ("pmpnet_plus", {}),
    "v2depth_dino_stereo": ("v2depth_dino", _STEREO),
    "depth_anything": ("default", _DEPTH_ANYTHING | {"optimizer.backbone_rate": 2e-5 / 3e-4}),
    "depth_anything_slow": ("default", _DEPTH_ANYTHING | {"optimizer.backbone_rate": 5e-6 / 3e-4}),
    "resnet_head": ("default", _PLAIN),
    "resnet_head_zoom": ("default", _PLAIN | {"augment.max_zoom": 1.7}),
    "resnet_head_stereo": ("default", _PLAIN | _STEREO | {"augment.max_zoom": 1.7}),
    "v2depth_dino_head": ("v2depth_dino", _HEAD),
    "v2depth_plus_head": ("v2depth_plus", _HEAD),
    "v2depth_fast": ("v2depth_fast", {}),
    "v2depth_full": ("v2depth_fast", {f"model.{name}": config.model_config("V2Depth")[name] for name in _PAPER_MODEL}),
}
_KITTI_ONLY = ("v2depth_dino_stereo", "resnet_head_zoom", "resnet_head_stereo")


class Cell(NamedTuple):
    """One run."""

    row: str
    benchmark: str
    seed: int


def cell_config(cell: Cell, args: argparse.Namespace) -> ConfigDict:
    """A row's config, for one dataset and seed."""
    benchmark, settings = BENCHMARKS[cell.benchmark], config.derive(*ROWS[cell.row])
    backbone = "dinov2" if "dinov2" in settings.backbone_weights else "resnet18"
    changes = {
        "seed": cell.seed,
        "num_steps": _TINY_STEPS[backbone] if args.tiny else settings.num_steps,
        "batch_size": 4 if args.tiny else benchmark.batch_size,
        "backbone_weights": getattr(args, backbone) or settings.backbone_weights,
        "data.sources": (f"folder:{getattr(args, cell.benchmark)}",),
        "data.image_size": benchmark.tiny_size if args.tiny else benchmark.size,
        "data.validation": args.held_out,
        "pipeline": "memory",
        "tensorboard": False,
        "checkpoint_every": 10**9,
        "validation.every": 10**9,
    }
    return config.update_from_text(config.update(settings, changes), dict(pair.split("=", 1) for pair in args.set))


def run_cell(cell: Cell, args: argparse.Namespace) -> Figures:
    """Trains and scores, unless that is done."""
    logging.getLogger("depthjax").setLevel(logging.WARNING)
    settings, benchmark = cell_config(cell, args), BENCHMARKS[cell.benchmark]
    workdir, split = args.workdir / cell.row / f"{cell.benchmark}{cell.seed}", "validation" if args.held_out else "test"

    def score(model: DepthModel) -> Figures:
        options = {"split": split, "median_scaling": benchmark.median_scaling}
        result = depthjax.evaluation.evaluate(model, settings.data.sources[0], benchmark.protocol, **options)
        rate = np.median([entry.get("images_per_second", np.nan) for entry in log_entries(workdir)])
        return {
            **{name: result.metrics[name] for name in ("abs_rel", "delta1")},
            "interval_95": (result.to_json()["interval_95"] or {}).get("abs_rel"),
            "sparsification": result.sparsification,
            "steps": settings.num_steps,
            "step_seconds": settings.num_steps * settings.batch_size / float(rate),
        }

    figures = figures_of(settings, workdir, [split], score)
    print(*cell, {name: figures[name] for name in ("abs_rel", "delta1", "step_seconds")}, flush=True)
    return figures


Runs = dict[str, dict[str, list[Figures]]]  # by row and dataset


def table(runs: Runs, *, tiny: bool) -> str:
    """Markdown: abs_rel / delta1, as means over seeds."""

    def text(seeds: list[Figures]) -> str:
        if not seeds:
            return ""
        errors, count = [run["abs_rel"] for run in seeds], len(seeds)
        scores = f"{np.mean(errors):.3f}" + (f" ± {spread(errors):.3f}" if count > 1 else "")
        slow = not tiny and min(run["step_seconds"] for run in seeds) > _MOST_STEP_SECONDS
        notes = f"{count} seed{'s' * (count > 1)}" + (f", over {_MOST_STEP_SECONDS} s of steps" if slow else "")
        return f"{scores} / {np.mean([run['delta1'] for run in seeds]):.3f} ({notes})"

    lines = [f"| Row | {' | '.join(BENCHMARKS)} |", "|---" * (1 + len(BENCHMARKS)) + "|"]
    lines += [
        f"| `{row}` | {' | '.join(text(cells.get(name, [])) for name in BENCHMARKS)} |" for row, cells in runs.items()
    ]
    return "\n".join(lines) + "\n"


def sparsification_plot(runs: Runs) -> bytes:
    """A PNG of the recommended configs' curves, for their first seed."""
    figure = Figure((9, 3.4), 100, layout="constrained")
    for axes, name in zip(figure.subplots(1, len(BENCHMARKS)), BENCHMARKS, strict=True):
        for colour, row in enumerate(list(ROWS)[:3]):
            for run in runs.get(row, {}).get(name, [])[:1]:
                if curve := run["sparsification"]:
                    axes.plot(curve["removed"], curve["by_uncertainty"], f"C{colour}", label=row)
                    axes.plot(curve["removed"], curve["by_error"], f"C{colour}:")
                    axes.legend()
        axes.set(title=name, xlabel="share of pixels removed (dotted: oracle)", ylabel="abs_rel", ylim=0)
    return png(figure)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kitti", metavar="FOLDER", help="stereo pairs with metric depth")
    parser.add_argument("--nyu", metavar="FOLDER", help="frames whose depth has an unknown scale")
    parser.add_argument("--tiny", action="store_true", help="small images and few steps, for a CPU")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1, help="runs that share the device")
    parser.add_argument("--held-out", action="store_true", help="score on the validation frames")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="change every row's config")
    for backbone in _TINY_STEPS:
        parser.add_argument(f"--{backbone}", metavar="F.safetensors", help="its weights, instead of the hub's")
    parser.add_argument("--workdir", type=Path, default=Path("runs/accuracy"))
    parser.add_argument("--out", type=Path, default=Path("experiments/results"))
    args = parser.parse_args(argv)
    if not (args.kitti or args.nyu):
        parser.error("give --kitti, --nyu or both")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    """The command."""
    args = _parse(argv)
    cells = [
        Cell(row, name, seed)
        for seed in range(args.seeds)
        for name in BENCHMARKS
        for row in args.rows
        if getattr(args, name) and (name == "kitti" or row not in _KITTI_ONLY)
    ]
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Or the first run would take the whole card.
    runs: Runs = {row: collections.defaultdict(list) for row in args.rows}
    # A process for each run, since on CPU a whole study's compiled kernels would pass Linux's limit on mappings.
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for cell, figures in zip(cells, pool.map(functools.partial(run_cell, args=args), cells), strict=True):
            runs[cell.row][cell.benchmark].append(figures)
    stem = args.out / "_".join(["accuracy", *["tiny"] * args.tiny, *["held_out"] * args.held_out])
    files.write_json(stem.with_suffix(".json"), {"changes": args.set, "environment": environment(), "runs": runs})
    files.write_whole(stem.with_suffix(".md"), table(runs, tiny=args.tiny).encode())
    files.write_whole(stem.with_suffix(".png"), sparsification_plot(runs))
    print(table(runs, tiny=args.tiny))


if __name__ == "__main__":
    main()
