"""Evaluations by the names that the command line uses."""

import dataclasses
import os
from typing import Any

from depthjax import files
from depthjax.data import open_dataset
from depthjax.data.splits import named_split
from depthjax.errors import InputError
from depthjax.evaluation import evaluator, protocols
from depthjax.evaluation.results import Result


def plan(
    model: evaluator.Predictor | files.PathLike,
    data: str | None = None,
    protocol: str | protocols.Protocol = "plain",
    *,
    split: str | None = None,
    truth: files.PathLike | None = None,
    truth_type: str | None = None,
    median_scaling: bool = False,
    depth_scale: float | None = None,
    split_dir: files.PathLike | None = None,
) -> evaluator.Evaluation:
    """Pairs predictions with truth, and scores nothing yet.

    Args:
      model: a loaded model, or a directory of saved predictions.
      data: `DATASET:SOURCE`.
      protocol: a name or a value.
      split: by default the protocol's own, which is "test" for all but `make3d_pmpnet`.
      truth: a directory of depth files, instead of `data`, for saved predictions.
      truth_type: by default the protocol's own.
      median_scaling: scale each prediction to its truth, even if the protocol does not.
      depth_scale: PNG values per metre, for saved predictions and the `truth` directory.
      split_dir: where published split lists are, if they are not to be downloaded.
    """
    chosen = protocols.named(protocol)
    chosen = chosen.with_median_scaling() if median_scaling else chosen
    if isinstance(model, str | os.PathLike) and truth is not None and data is None:
        return evaluator.of_files(model, truth, chosen, depth_scale)
    if data is None or truth is not None:
        raise InputError("a model is scored on --data, and saved predictions on either --data or --truth")
    dataset, split = open_dataset(data, split_dir), split or chosen.split
    frames, kind = named_split(dataset, split), evaluator.choose_truth(dataset, chosen, truth_type)
    if isinstance(model, str | os.PathLike):
        evaluation = evaluator.of_files(model, (dataset, frames, kind), chosen, depth_scale)
    else:
        evaluation = evaluator.of_model(model, dataset, frames, chosen, kind)
    return dataclasses.replace(evaluation, data=f"{dataset.name}, split {split}", origin=(dataset.name, split, kind))


def evaluate(
    model: evaluator.Predictor | files.PathLike,
    data: str | None = None,
    protocol: str | protocols.Protocol = "plain",
    **options: Any,
) -> Result:
    """Scores a model or saved predictions. It takes what `plan` takes."""
    return plan(model, data, protocol, **options).run()
