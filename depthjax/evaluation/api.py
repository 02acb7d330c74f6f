"""Evaluations by the names that the command line uses."""

import dataclasses
import os
from typing import Any

from depthjax import files
from depthjax.data import Dataset, Split, open_dataset
from depthjax.data.divisions import require_same_division
from depthjax.data.splits import named_split
from depthjax.errors import InputError
from depthjax.evaluation import evaluator, protocols
from depthjax.evaluation.results import Result
from depthjax.storage.description import Description


def split_for(model: object, dataset: Dataset, name: str) -> Split:
    """`named_split`, in which `validation` is what the model's run held out, if it trained on such a dataset."""
    if isinstance(description := getattr(model, "description", None), Description):
        data = description.config["data"]
        kinds = {source.partition(":")[0] for source in data.get("sources", [dataset.name])}  # An export keeps none.
        if dataset.name in kinds and data["split"].partition(":")[0] in dataset.splits:
            how = data["split"] if data["validation"] else None, description.hold_out_rule
            if (split := named_split(dataset, name, *how)).held_out_of:
                require_same_division(description.divisions, dataset, named_split(dataset, "validation", *how))
            return split
    return named_split(dataset, name)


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
        if split or truth_type:
            raise InputError("--split and --truth-type choose within --data, and --truth is scored as it is")
        return evaluator.of_files(model, truth, chosen, depth_scale)
    if data is None or truth is not None:
        raise InputError("a model is scored on --data, and saved predictions on either --data or --truth")
    dataset, split = open_dataset(data, split_dir), split or chosen.split
    frames = split_for(model, dataset, split)
    kind = evaluator.choose_truth(dataset, chosen, truth_type)
    if isinstance(model, str | os.PathLike):
        evaluation = evaluator.of_files(model, (dataset, frames, kind), chosen, depth_scale)
    else:
        evaluation = evaluator.of_model(model, dataset, frames, chosen, kind)
    label = f"{dataset.name}, split {split}" + (f" of {frames.held_out_of}" if frames.held_out_of else "")
    if frames.own_list:
        return dataclasses.replace(evaluation, data=f"{label}, not by the published list")
    return dataclasses.replace(evaluation, data=label, origin=(dataset.name, split, kind))


def evaluate(
    model: evaluator.Predictor | files.PathLike,
    data: str | None = None,
    protocol: str | protocols.Protocol = "plain",
    **options: Any,
) -> Result:
    """Scores a model or saved predictions. It takes what `plan` takes."""
    return plan(model, data, protocol, **options).run()
