"""Trains every row of both papers' ablation tables with several seeds, and writes a table and a plot.

Run it again to continue: finished runs are read back, and an unfinished one resumes from its checkpoint.
"""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict

import depthjax
from depthjax import config, files
from depthjax.data import open_dataset
from depthjax.data.builder import prepare
from depthjax.inference import DepthModel
from depthjax.models.ablations import ABLATIONS
from depthjax.training.plan import environment
from depthjax.views import SECOND_VIEWS
from experiments.benchmark.timing import Figures
from experiments.geometry import simulator_geometry
from experiments.runs import figures_of, log_entries, png, spread

# A wide baseline, so that the typical disparity exceeds a feature cell at this size.
DATA = "synthetic:size=64x192,baseline=1.6,seed=1,train=1600,test=100"
SMALL = {
    "V2Depth": {},
    "PMPNet": {
        "model": "PMPNet",
        "model.encoder_width": 12,
        "model.encoder_blocks": (1, 1, 3),
        "model.features": 24,
        "model.shifts": 12,
    },
}
ROWS: dict[str, dict[str, Any]] = {
    f"{model}/{row}": {"ablation": row} for model, rows in ABLATIONS.items() for row in rows
} | {
    # Beyond the tables: the full models with other losses.
    "V2Depth/no_surface_term": {"model.surface_weight": 0.0},
    "PMPNet/l1": {"loss.depth": "l1"},
    "PMPNet/l1_triangle_weight_1": {"loss.depth": "l1", "model.triangle_weight": 1.0},
}
COLUMNS = ("abs_rel", "delta1", "edge_abs_rel")
Runs = dict[str, list[dict[str, Any]]]


def row_config(row: str, seed: int, steps: int, data: str, base: str | None) -> ConfigDict:
    """One run's config. Without `base`, the models are small enough for a CPU."""
    settings = config.load(base) if base else config.derive("v2depth_demo", SMALL[row.partition("/")[0]])
    common = {"data.sources": (data,), "data.validation": False, "tensorboard": False, "log_every": max(steps // 12, 1)}
    return config.update(settings, {**ROWS[row], "seed": seed, "num_steps": steps, **common})


def run_one(settings: ConfigDict, workdir: Path, data: str, protocol: str) -> Figures:
    """The last checkpoint's scores on the test split, and how the run went."""

    def score(model: DepthModel) -> Figures:
        result, entries = depthjax.evaluation.evaluate(model, data, protocol), log_entries(workdir)
        figures = {name: result.metrics[name] for name in ("abs_rel", "delta1")}
        if edges := result.parts(["near edges"]):
            figures["edge_abs_rel"] = edges["near edges"]["abs_rel"]
        figures |= {"first_loss": entries[0]["loss"], "last_loss": entries[-1]["loss"]}
        figures |= {name: value for name, value in entries[-1].items() if name.startswith("size_")}
        if data.startswith("synthetic:") and "=" in data and getattr(model.module, "second_view", None) == "right":
            figures |= simulator_geometry(model, data)
        return figures

    return figures_of(settings, workdir, [data, protocol], score)


def table(runs: Runs) -> str:
    """Markdown, with the mean and standard deviation over seeds."""
    lines = [f"| Row | Seeds | {' | '.join(COLUMNS)} | Loss, first to last |", "|---" * (len(COLUMNS) + 3) + "|"]
    for row, seeds in runs.items():
        columns = ([run[name] for run in seeds if name in run] for name in COLUMNS)
        cells = [f"{np.mean(values):.4f} ± {spread(values):.4f}" if values else "" for values in columns]
        first, last = (np.mean([run[name] for run in seeds]) for name in ("first_loss", "last_loss"))
        lines.append(f"| {row} | {len(seeds)} | {' | '.join(cells)} | {first:.2f} to {last:.2f} |")
    return "\n".join(lines) + "\n"


def plot(runs: Runs) -> bytes:
    """A PNG of each row's abs_rel."""
    figure = Figure((6.5, 1.2 + 0.3 * len(runs)), 100, layout="constrained")
    axes = figure.subplots()
    for y, seeds in enumerate(runs.values()):
        values = [run["abs_rel"] for run in seeds]
        axes.plot(values, [y] * len(values), ".", color="0.6")
        axes.errorbar(np.mean(values), y, xerr=spread(values), fmt="o", color="C0", capsize=3)
    axes.set(yticks=range(len(runs)), yticklabels=list(runs), xlabel="abs_rel: mean, standard deviation and each seed")
    axes.invert_yaxis()
    axes.grid(axis="x", color="0.9")
    return png(figure)


def main(argv: Sequence[str] | None = None) -> None:
    """The command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workdir", type=Path, default=Path("runs/ablation"))
    parser.add_argument("--out", type=Path, default=Path("experiments/results"))
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="MODEL/ROW")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--data", default=DATA)
    parser.add_argument("--protocol", default="plain")
    parser.add_argument("--config", help="a base config, such as v2depth_kitti, instead of the small models")
    args = parser.parse_args(argv)
    logging.getLogger("depthjax").setLevel(logging.WARNING)
    base_model = config.load(args.config).model.name if args.config else ""
    source = args.data
    if (dataset := open_dataset(source)).name == "synthetic" and not dataset.prepared:
        # Drawing the scenes takes as long as a small run, so it is done once for all.
        source = f"synthetic:{prepare(dataset, views=SECOND_VIEWS).source}"
    runs: Runs = {}
    for row in (row for row in args.rows if row.startswith(base_model)):
        for seed in range(args.seeds):
            settings = row_config(row, seed, args.steps, source, args.config)
            runs.setdefault(row, []).append(
                run_one(settings, args.workdir / row / f"seed{seed}", args.data, args.protocol)
            )
            print(row, seed, runs[row][-1], flush=True)
        # On CPU every compiled kernel is a memory mapping, and a whole study would pass Linux's limit on those.
        jax.clear_caches()
    method = {"data": args.data, "protocol": args.protocol, "steps": args.steps, "config": args.config}
    files.write_json(args.out / "ablation.json", {**method, "environment": environment(), "runs": runs})
    files.write_whole(args.out / "ablation.md", table(runs).encode())
    files.write_whole(args.out / "ablation.png", plot(runs))
    print(table(runs))


if __name__ == "__main__":
    main()
