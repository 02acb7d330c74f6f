"""What the studies share: a run that is trained and scored only once, and the summary of several seeds."""

import io
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict

import depthjax
from depthjax import files
from depthjax.inference import DepthModel
from depthjax.training import checks
from experiments.benchmark.timing import Figures


def log_entries(workdir: Path) -> list[dict[str, float]]:
    """A run's training entries."""
    return [
        entry for line in (workdir / "metrics.jsonl").read_text().splitlines() if "loss" in (entry := json.loads(line))
    ]


def figures_of(
    settings: ConfigDict, workdir: Path, asked: list[Any], score: Callable[[DepthModel], Figures]
) -> Figures:
    """Trains, scores the last checkpoint, and keeps the figures beside it. `asked` says how it is scored."""
    path, asked = workdir / "figures.json", [settings.num_steps, *asked]
    if path.exists():
        stored = files.read_json(path)
        checks.check_same_run(stored["config"], settings, workdir)
        if stored["asked"] == asked:
            return stored["figures"]
    if depthjax.training.train(settings, workdir) < settings.num_steps:
        raise SystemExit("Stopped. The same command continues the study.")
    figures = score(depthjax.load(workdir, model_class=settings.model.name))
    files.write_json(path, {"config": settings.to_dict(), "asked": asked, "figures": figures})
    return figures


def spread(values: Sequence[float]) -> float:
    """The standard deviation over seeds."""
    return float(np.std(values, ddof=1)) if len(values) > 1 else 0.0


def png(figure: Figure) -> bytes:
    """A plot's file."""
    figure.savefig(buffer := io.BytesIO(), format="png")
    return buffer.getvalue()
