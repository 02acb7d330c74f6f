"""The frames that a run trains and validates on, and what they imply for the model."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from depthjax import colour
from depthjax.data import Dataset, Example, Frame, Split, inspection, load_example, open_dataset
from depthjax.data.batches import Batch, to_row
from depthjax.data.divisions import Division, division
from depthjax.data.splits import HOLD_OUT_RULE, evenly, named_split, training_and_validation
from depthjax.errors import InputError, abridge
from depthjax.framing import Framing
from depthjax.ops import Camera
from depthjax.threads import ordered_map

log = logging.getLogger(__name__)
NO_TRUTH = "none"  # The `data.truth_type` that trains from stereo pairs alone.
_FOR_SCORING = {"scanner_x", "ray_length"}  # Truth types that are not camera z.
_DISPARITY_RANGE = (0.06, 0.004)  # Shares of the width; they stand in for the depth range where there is no truth.
_SURVEYED, _COMPARED = 32, 8  # frames of each dataset
_DEPTH_PER_BASELINE = 25  # Without stereo, the virtual view has about KITTI's proportions.


@dataclasses.dataclass(frozen=True)
class Part:
    """One dataset's share of a run. It never includes a test split."""

    dataset: Dataset
    split: Split  # all that training and validation are drawn from
    truth_type: str
    training: Sequence[Frame]
    validation: Sequence[Frame]

    @classmethod
    def of(cls, dataset: Dataset, config: ConfigDict, rule: int) -> "Part":
        """Holds out validation frames, and drops training frames that nothing would supervise."""
        data, stereo = config.data, config.loss.photometric > 0
        if data.truth_type in _FOR_SCORING:
            raise InputError(f"data.truth_type is {data.truth_type}, which is for scoring; models learn camera z")
        has_choice = len(dataset.truth_types.keys() - _FOR_SCORING) > 1
        truth_type = dataset.truth_type(data.truth_type if has_choice and data.truth_type != NO_TRUTH else None)
        split = named_split(dataset, data.split)
        frames, held = training_and_validation(dataset, data.split, rule) if data.validation else (split.frames, [])
        if data.truth_type == NO_TRUTH:
            frames = [dataclasses.replace(frame, truths={}, metric=True) for frame in frames]
        if not (training := [f for f in frames if truth_type in f.truths or (stereo and "right" in f.views)]):
            lack = f"truth ({dataset.truth_types[truth_type]})"
            if stereo:
                lack = "a right view" if data.truth_type == NO_TRUTH else f"{lack} or a right view"
            elif any("right" in frame.views for frame in frames):
                lack += "; to train from its stereo pairs alone, set --config.loss.photometric=1"
            raise InputError(f"{dataset.source}: no training frame has {lack}")
        return cls(dataset, split, truth_type, training, held)

    def report(self, second_view: str | None, *, photometric: bool) -> None:
        """Says what was found, and what was not."""
        split = self.split
        views = (
            f", {sum(second_view in f.views for f in self.training)} with a {second_view} view" if second_view else ""
        )
        log.info(
            f"{self.dataset.name}: {len(self.training)} training frames{views}; {len(self.validation)} for validation"
        )
        if split.missing:
            count = f"{split.missing} of {split.expected}"
            log.warning(f"{self.dataset.name}: {count} training frames are missing. {split.advice}".strip())
        used = {frame.name for frame in (*self.training, *self.validation)}
        if lacking := [frame.name for frame in split.frames if frame.name not in used]:
            log.warning(
                f"{self.dataset.name}: {len(lacking)} frames have no truth and are left out: {abridge(lacking)}"
            )
        if photometric and (problem := inspection.stereo_order_problem(self.training)):
            log.warning(f"{self.dataset.name}: {problem}")


def open_parts(config: ConfigDict, rule: int = HOLD_OUT_RULE) -> list[Part]:
    """Lists every source of a config, and holds out validation frames by `rule`."""
    data = config.data
    parts = [Part.of(open_dataset(spec, data.split_dir or None), config, rule) for spec in data.sources]
    if {"kitti", "kitti_stereo"} <= {part.dataset.name for part in parts}:
        raise InputError("kitti_stereo has frames of kitti's test drives, so training on both would spoil the test")
    if data.truth_type not in ("", NO_TRUTH) and all(part.truth_type != data.truth_type for part in parts):
        parts[0].dataset.truth_type(data.truth_type)  # Raises, and lists the types.
    return parts


def is_metric(parts: Sequence[Part]) -> bool:
    """Whether any training frame has a known scale."""
    return any(frame.metric for part in parts for frame in part.training)


def digest(parts: Sequence[Part]) -> str:
    """Identifies the frames, wherever they are stored."""
    names = [[[frame.name for frame in frames] for frames in (part.training, part.validation)] for part in parts]
    return hashlib.sha256(json.dumps(names).encode()).hexdigest()[:16]


def divisions(parts: Sequence[Part]) -> list[Division]:
    """What lets an evaluation tell whether a dataset still holds out the same frames."""
    return [division(part.dataset, part.training, part.validation) for part in parts]


def _sample(parts: Sequence[Part], count: int, *, in_metres: bool = False) -> list[tuple[Frame, str]]:
    """Training frames of each dataset with their truth type: any, or only those with truth `in_metres`."""
    return [
        (frame, part.truth_type)
        for part in parts
        for frame in evenly(
            [f for f in part.training if not in_metres or (f.metric and part.truth_type in f.truths)], count
        )
    ]


def _measurements(part: Part, second_view: str | None) -> dict[str, list[Any]]:
    frames, load = part.training, colour.as_stored()(load_example)
    examples = list(ordered_map(lambda pair: load(*pair, second_view), _sample([part], _COMPARED)))
    return {
        **{name: [getattr(frame.camera, name) for frame in frames] for name in Camera._fields},
        "baseline": _baselines([part]),
        "share of metric frames": [frame.metric for frame in frames],
        "share of frames with truth": [part.truth_type in frame.truths for frame in frames],
        "share of frames with a second view": [second_view in frame.views for frame in frames],
        "brightness": [example.image.mean() for example in examples],
        "brightness in the second view": [example.view.image.mean() for example in examples if example.view],
        "depth": [example.depth.mean(dtype=float) for example in examples if example.depth is not None],
    }


def means(parts: Sequence[Part], second_view: str | None) -> dict[str, float]:
    """Means that change with the cameras, the depth scale or the images. A hash would change with the decoder too."""
    sources = [_measurements(part, second_view) for part in parts]
    groups = {"": {name: [value for own in sources for value in own[name]] for name in sources[0]}}
    for number, (part, own) in enumerate(zip(parts, sources, strict=True), 1):
        if len(parts) > 1:  # Two sources could change places, and leave the overall means as they are.
            groups[f" in source {number}"] = own
        held_out = dataclasses.replace(part, training=part.validation)
        groups[f" in source {number}'s validation frames"] = _measurements(held_out, None)
    return {
        name + where: float(np.mean(found)) for where, own in groups.items() for name, found in own.items() if found
    }


def _baselines(parts: Sequence[Part]) -> list[float]:
    poses = (frame.views["right"].pose for part in parts for frame in part.training if "right" in frame.views)
    return [abs(float(pose.baseline)) for pose in poses if pose]


@dataclasses.dataclass(frozen=True)
class Survey:
    """Measurements on a sample of the training frames, at the training size."""

    framing: Framing
    focal_px: float
    metric: bool
    depth_range: tuple[float, float]
    unsupervised_top: float
    canonical_span: tuple[float, float]  # `depth_range` for one common focal length
    canonical_range: tuple[float, float]  # the same, with a margin
    baseline: float
    has_truth: bool

    @classmethod
    def of(cls, parts: Sequence[Part], config: ConfigDict, canonical_focal: float | None) -> "Survey":
        """Decodes a few frames of each dataset. The common focal length is by default their median."""
        sample = _sample(parts, _SURVEYED)
        height, width = config.data.image_size
        aspects = ordered_map(lambda pair: _filling_aspect(load_example(pair[0]), height, width), sample)
        framing = Framing(height, width, config.data.pixel_aspect or float(np.median(list(aspects))))

        def decoded(pair: tuple[Frame, str]) -> Batch:
            return to_row(load_example(*pair), framing, config.data.max_depth, with_view=False)

        rows = list(ordered_map(decoded, sample))
        focal = float(np.median([row.camera.fx for row in rows]))
        baselines = _baselines(parts)
        by_stereo = bool(baselines) and config.loss.photometric > 0
        # Depth of unknown scale says nothing about the range where metres come from other truth, or from stereo.
        in_metres = _sample(parts, _SURVEYED, in_metres=True)
        scaled = list(ordered_map(decoded, in_metres)) if in_metres and in_metres != sample else rows
        depths = [row.depth[row.depth > 0] for row in scaled] if in_metres or not by_stereo else []
        if not any(depth.size for depth in depths):
            if not by_stereo:
                names = abridge([frame.name for frame, _ in in_metres or sample])
                raise InputError(f"the depth maps of {names} have no measurement")
            depths = [row.camera.fx * np.median(baselines) / width / np.array(_DISPARITY_RANGE) for row in scaled]
        canonical = canonical_focal or focal
        common = np.concatenate([depth * canonical / row.camera.fx for depth, row in zip(depths, scaled, strict=True)])
        near, far = np.quantile(common, (0.001, 0.999))
        coverage = np.mean([(row.depth > 0).mean(1) for row in rows], 0)
        low, high = np.quantile(np.concatenate(depths), (0.001, 0.999))
        return cls(
            framing,
            focal,
            is_metric(parts),
            (float(low / 1.01), float(high * 1.01)),
            float(np.argmax(coverage > 0.05 * coverage.max()) / height),
            (float(near), float(far)),
            (float(near / 2 / config.augment.max_zoom), float(far * 1.25)),
            float(np.median(baselines) if baselines else np.median(common) / _DEPTH_PER_BASELINE),
            any(part.truth_type in frame.truths for part in parts for frame in part.training),
        )

    def covering(self, depth_range: Sequence[float]) -> tuple[float, float]:
        """Another model's canonical range, widened at each end that this data passes."""
        near, far = depth_range
        if not self.metric:
            return near, far
        (lowest, highest), (wider_near, wider_far) = self.canonical_span, self.canonical_range
        return wider_near if lowest < near else near, wider_far if highest > far else far

    def model_settings(self, settings: ConfigDict) -> dict[str, object]:
        """`settings` with a measured value wherever it leaves one open."""
        measured = {
            "canonical_focal": self.focal_px,
            "depth_range": self.canonical_range,
            "virtual_baseline": self.baseline,
        }
        settled = {key: measured.get(key) if value is None else value for key, value in settings.to_dict().items()}
        # Only truth teaches an uncertainty, and an untrained one would pass for real.
        return settled | ({"uncertainty": False} if "uncertainty" in settled and not self.has_truth else {})


def _filling_aspect(example: Example, height: int, width: int) -> float:
    """fy / fx after stretching the image to the training size."""
    camera = example.camera.resized(width / example.image.shape[1], height / example.image.shape[0])
    return camera.fy / camera.fx
