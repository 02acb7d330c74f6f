"""Scores and pictures during training, from frames held out of the training split."""

import dataclasses
import functools
import logging
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from depthjax import pictures
from depthjax.data import Frame, Split, load_example
from depthjax.data.splits import evenly
from depthjax.errors import InputError
from depthjax.evaluation import evaluator, protocols
from depthjax.evaluation.metrics import NAMES
from depthjax.inference import DepthModel, internal_pictures
from depthjax.models import registry
from depthjax.resizing import resize_image, resize_truth
from depthjax.threads import ordered_map
from depthjax.training import hosts
from depthjax.training.corpus import Part

log = logging.getLogger(__name__)
_PICTURED = 4


def _protocol(part: Part, model: DepthModel, name: str) -> protocols.Protocol:
    protocol = protocols.named(name)
    return protocol if model.metric and all(f.metric for f in part.validation) else protocol.with_median_scaling()


def _scored(part: Part, settings: ConfigDict, required_view: str | None) -> tuple[list[Frame], str]:
    """The frames to validate on, and their truth type."""
    # The protocol's own truth where the frames have it, so that a run on scans alone can still validate.
    own = evaluator.choose_truth(part.dataset, protocols.named(settings.protocol), None)
    truth_type = own if any(own in frame.truths for frame in part.validation) else part.truth_type
    usable = [f for f in part.validation if truth_type in f.truths and required_view in (None, *f.views)]
    return evenly(usable, settings.max_frames), truth_type


def _evaluation(part: Part, model: DepthModel, settings: ConfigDict) -> evaluator.Evaluation | None:
    protocol = _protocol(part, model, settings.protocol)
    frames, truth_type = _scored(part, settings, model.required_view)
    return evaluator.of_model(model, part.dataset, Split(frames, len(frames)), protocol, truth_type) if frames else None


def check_frames(parts: Sequence[Part], settings: ConfigDict) -> None:
    """Raises now, and not hours into the run, if a validation frame cannot be read or does not fit the protocol."""
    protocol = protocols.named(settings.protocol)
    for part in parts:
        frames, truth_type = _scored(part, settings, None)
        scorable = False
        for example in ordered_map(functools.partial(load_example, truth_type=truth_type), frames):
            assert example.depth is not None
            try:
                scorable |= bool(protocol.for_truth(metric=example.metric).valid(example.depth).any())
            except InputError as error:
                raise InputError(f"{part.dataset.source}: {error}; set --config.validation.protocol=plain") from error
        if not scorable and (frames or (part.validation and any(frame.truths for frame in part.training))):
            log.warning(
                f"{part.dataset.source}: no validation frame has truth in the range of {protocol.name}, "
                f"{protocol.statement()['range']}, so none gets a score or can choose --best. Is the depth scale right?"
            )


def validate(model: DepthModel, parts: Sequence[Part], settings: ConfigDict) -> dict[str, float]:
    """The mean metrics over all datasets' validation frames. Each host scores its share, and each frame counts once."""

    def own_share() -> list[list[float]]:
        rows = []
        for part in parts:
            if evaluation := _evaluation(part, model, settings):
                share = dataclasses.replace(evaluation, cases=hosts.own_share(evaluation.cases))
                rows += [[frame.metrics[name] for name in NAMES] for frame in share.run().frames]
        return rows

    rows = [row for share in hosts.together(own_share) for row in share]
    means = dict(zip(NAMES, np.mean(rows, 0).tolist(), strict=True)) if rows else {}
    return means and means | {"num_images": len(rows)}


def depth_pictures(model: DepthModel, parts: Sequence[Part]) -> dict[str, np.ndarray]:
    """Image, truth and prediction for a few frames, held out if any are, and the model's internals on the first."""
    rows, inside = [], None
    for part in parts:
        usable = [frame for frame in part.validation or part.training if model.required_view in (None, *frame.views)]
        for frame in evenly(usable, _PICTURED):
            example = load_example(frame, part.truth_type, registry.second_view(model.module))
            depth, _ = model.network_maps(example.image, example.camera, example.view if model.required_view else None)
            truth = np.zeros_like(depth) if example.depth is None else resize_truth(example.depth, depth.shape)
            rows.append((resize_image(example.image, depth.shape), truth, depth))
            inside = inside or example
    if inside is None:
        return {}
    drawn = internal_pictures(model, inside.image, inside.camera, inside.view)
    overview = pictures.comparison(rows, model.description.depth_range, model.description.unit)
    return {"depth_pictures": overview} | {f"inside/{name}": picture for name, picture in drawn.items()}
