"""Scores models on crops that move the horizon, which shows how much they lean on its row."""

import argparse
import collections
import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

import depthjax
from depthjax import files
from depthjax.data import Example, load_example, open_dataset
from depthjax.evaluation.api import split_for
from depthjax.evaluation.evaluator import Predictor
from depthjax.training.plan import environment

# By name: the share of each side that is kept, and the share of the lost rows that lay above it.
CROPS = {
    "whole": (1.0, 0.5),
    "centre": (0.7, 0.5),
    "low": (0.87, 1.0),
    "bottom": (0.7, 1.0),
    "top": (0.7, 0.0),
}


def cropped(example: Example, kept: float, above: float) -> Example:
    """The middle columns and some of the rows, with their camera and truth."""
    assert example.depth is not None
    height, width = example.image.shape[:2]
    rows, columns = round(height * kept), round(width * kept)
    top, left = round((height - rows) * above), (width - columns) // 2
    multiple = len(example.depth) // height  # Some datasets' truth is finer than their images.

    def window(array: np.ndarray, scale: int) -> np.ndarray:
        return array[top * scale : (top + rows) * scale, left * scale : (left + columns) * scale]

    return dataclasses.replace(
        example,
        image=window(example.image, 1),
        depth=window(example.depth, multiple),
        camera=example.camera.cropped(left, top),
    )


def errors(model: Predictor, examples: Iterable[Example]) -> dict[str, float]:
    """The mean abs_rel under `plain`, for each crop. The model is told the true focal length."""

    def error(example: Example) -> float:
        assert example.depth is not None
        depth, _ = model.network_maps(example.image, example.camera)
        return depthjax.evaluation.score(depth, example.depth, "plain")["abs_rel"]

    rows = [[error(cropped(example, *crop)) for crop in CROPS.values()] for example in examples]
    return dict(zip(CROPS, np.mean(rows, 0).tolist(), strict=True))


def main(argv: Sequence[str] | None = None) -> None:
    """The command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="LABEL=RUN", help="runs with one label are listed together")
    parser.add_argument("--data", required=True, metavar="DATASET:SOURCE")
    parser.add_argument("--split", default="validation")
    parser.add_argument("--out", type=Path, default=Path("experiments/results"))
    args = parser.parse_args(argv)
    dataset = open_dataset(args.data)
    truth = dataset.truth_type(None)
    runs = collections.defaultdict(list)
    for label, run in (pair.split("=", 1) for pair in args.models):
        model = depthjax.load(run)
        frames = split_for(model, dataset, args.split).frames
        runs[label].append(errors(model, (load_example(frame, truth) for frame in frames if truth in frame.truths)))
        print(run, {name: round(value, 3) for name, value in runs[label][-1].items()}, flush=True)
    files.write_json(args.out / "horizon.json", {"environment": environment(), "split": args.split, "runs": runs})


if __name__ == "__main__":
    main()
