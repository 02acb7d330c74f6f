"""The evaluator. It scores each frame once, on its own, from a function that gives its prediction."""

import collections
import dataclasses
import functools
import typing
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from depthjax import files, images
from depthjax.data import Dataset, Frame, Split, load_example
from depthjax.data.frames import Asset
from depthjax.errors import InputError, about, abridge
from depthjax.evaluation import breakdown, protocols, saved_files, sparsification
from depthjax.evaluation.metrics import depth_metrics
from depthjax.evaluation.protocols import Protocol
from depthjax.evaluation.results import FrameScore, Result
from depthjax.ops import Camera
from depthjax.threads import ordered_map
from depthjax.views import View

_MOST_STRETCH = 1.5  # How far a saved prediction's aspect ratio may be from its truth's.


class Predictor(typing.Protocol):
    """What the evaluator needs of a model."""

    @property
    def metric(self) -> bool:
        """Whether its output is in metres."""

    @property
    def required_view(self) -> str | None:
        """The second view that it cannot predict without."""

    def network_maps(
        self, image: np.ndarray, camera: Camera, view: View | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Depth over the whole image, at any resolution, and its uncertainty if there is one."""


@dataclasses.dataclass(frozen=True)
class Pair:
    """A prediction on its truth's grid, before scaling and clamping."""

    prediction: np.ndarray
    truth: np.ndarray
    image: np.ndarray | None = None
    uncertainty: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Case:
    """One frame to score. `load` gives None if it has no truth."""

    name: str
    scene: str
    load: Callable[[], Pair | None]
    metric: bool = True


def _finite(prediction: np.ndarray) -> np.ndarray:
    if bad := np.count_nonzero(~np.isfinite(prediction)):
        raise InputError(f"the prediction has {bad} NaN or infinite values")
    return prediction


def _saved_pair(prediction: np.ndarray, truth: np.ndarray, protocol: Protocol) -> Pair:
    """Aligns a prediction whose making is unknown, so its shape must tell what it covers."""
    protocol.window(truth.shape)
    prediction = _finite(prediction)
    if protocol.region == "make3d":
        if prediction.shape == truth.shape:
            return Pair(prediction, truth)
        if prediction.shape[0] > prediction.shape[1]:  # The whole upright photograph, and not the strip.
            prediction = prediction[protocol.image_rows(len(prediction))]
    elif protocol.region in ("garg", "kb_garg") and prediction.shape == protocols.KB_SIZE != truth.shape:
        rows, columns = protocols.kb_window(truth.shape)
        prediction = np.pad(prediction, [(rows.start, 0), (columns.start, truth.shape[1] - columns.stop)], mode="edge")
    elif abs(np.log(np.divide(*prediction.shape) / np.divide(*truth.shape))) > np.log(_MOST_STRETCH):
        raise InputError(f"a prediction of shape {prediction.shape} does not fit truth of shape {truth.shape}")
    return Pair(protocol.aligned(prediction, truth.shape), truth)


def final_prediction(pair: Pair, protocol: Protocol, valid: np.ndarray) -> np.ndarray:
    """The prediction as it is scored: scaled if the protocol says so, then clamped to its range."""
    scale = protocol.scale(pair.prediction[valid].astype(float), pair.truth[valid].astype(float))
    # Make3D has no lower clamp, and the floor only keeps its logarithms finite.
    return np.clip(pair.prediction.astype(float) * scale, max(protocol.min_depth, 1e-12), protocol.max_depth)


def _score_case(case: Case, protocol: Protocol) -> FrameScore | None:
    if (pair := case.load()) is None:
        return None
    protocol = protocol.for_truth(metric=case.metric)
    with about(case.name):
        if not (valid := protocol.valid(pair.truth)).any():
            return None
        prediction = final_prediction(pair, protocol, valid)[valid]
    metrics = depth_metrics(prediction, pair.truth[valid].astype(float), log_base=protocol.log_base)
    parts = breakdown.abs_rel_by_part(prediction, pair.truth, valid, metric=case.metric)
    curves = None
    if pair.uncertainty is not None:
        curves = sparsification.curves(np.abs(prediction / pair.truth[valid] - 1), pair.uncertainty[valid])
    return FrameScore(case.name, case.scene, metrics, parts, curves, float(pair.truth[valid].mean(dtype=float)))


def score(prediction: ArrayLike, truth: ArrayLike, protocol: str | Protocol = "kitti_newcrfs") -> dict[str, float]:
    """One image's metrics. Both maps are `[H, W]` in metres, and the protocol does all cropping and masking."""
    prediction, truth = (np.ma.asarray(values, float).filled(np.nan) for values in (prediction, truth))
    protocol = protocols.named(protocol)
    if prediction.ndim != 2 or truth.ndim != 2 or not prediction.size or not truth.size:
        raise InputError(f"score takes two maps of rows by columns, not shapes {prediction.shape} and {truth.shape}")
    pair = _saved_pair(prediction, images.measured(truth), protocol)
    if (scored := _score_case(Case("the image", "", lambda: pair), protocol)) is None:
        raise InputError(f"the truth has no pixel in the region and range of {protocol.name}")
    return scored.metrics


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """Frames and a protocol, ready to be scored."""

    cases: Sequence[Case]
    protocol: Protocol
    data: str
    conditions: dict[str, str]
    missing: int = 0
    origin: tuple[str, str, str] | None = None  # the dataset, split and truth type, if the frames are one split

    def run(self) -> Result:
        """Scores every frame, on several threads."""
        if not self.protocol.scaling and (relative := [case.name for case in self.cases if not case.metric]):
            raise InputError(f"the truth of {abridge(relative, 1)} has an unknown scale; add --median-scaling")
        scores = ordered_map(functools.partial(_score_case, protocol=self.protocol), self.cases)
        frames = list(tqdm(scores, "evaluating", len(self.cases), leave=False, disable=None))
        without = [case.name for case, frame in zip(self.cases, frames, strict=True) if frame is None]
        return Result(self.protocol.name, self.conditions, self.data, [f for f in frames if f], without, self.missing)


def choose_truth(dataset: Dataset, protocol: Protocol, requested: str | None) -> str:
    """The truth type that the user named, else the protocol's own, else the dataset's default."""
    own = protocol.truth_type if protocol.truth_type in dataset.truth_types else None
    # monodepth2's raw truth is the scanner's forward distance.
    return own if requested == "raw" and own == "scanner_x" else dataset.truth_type(requested or own)


def _model_pair(model: Predictor, frame: Frame, truth_type: str, protocol: Protocol) -> Pair | None:
    if truth_type not in frame.truths:
        return None
    example = load_example(frame, truth_type, model.required_view)
    assert example.depth is not None
    rows = protocol.image_rows(len(example.image))
    image, camera, view = example.image[rows], example.camera.cropped(0, rows.start), example.view
    view = view and view._replace(image=view.image[rows])
    with about(frame.image.origin):
        if model.required_view and not view:
            raise InputError(f"has no {model.required_view} frame, which this model needs")
        protocol.window(example.depth.shape)
        depth, uncertainty = model.network_maps(image, camera, view)
        prediction, mirrored = _finite(depth), None
        if protocol.flip:
            view = view and view._replace(image=view.image[:, ::-1], pose=view.pose.mirrored())
            mirrored = _finite(model.network_maps(image[:, ::-1], camera.mirrored(image.shape[1]), view)[0])[:, ::-1]
    uncertainty = None if uncertainty is None else protocol.aligned(uncertainty, example.depth.shape)
    return Pair(protocol.aligned(prediction, example.depth.shape, mirrored), example.depth, example.image, uncertainty)


def of_model(model: Predictor, dataset: Dataset, split: Split, protocol: Protocol, truth_type: str) -> Evaluation:
    """The evaluation of a model on some of a dataset's frames."""
    if not model.metric and not protocol.scaling:
        raise InputError("the model was trained on depth of unknown scale; add --median-scaling")
    frames = [frame for frame in split.frames if not model.required_view or model.required_view in frame.views]
    if not frames:
        raise InputError(f"{dataset.source}: no frame has a {model.required_view} frame, which this model needs")
    cases = [
        Case(f.name, f.scene, functools.partial(_model_pair, model, f, truth_type, protocol), f.metric) for f in frames
    ]
    conditions = {"truth": dataset.truth_types[truth_type], **protocol.statement(metric=all(c.metric for c in cases))}
    return Evaluation(cases, protocol, dataset.name, conditions, split.missing + len(split.frames) - len(frames))


def _file_pair(path: Path | None, scale: float | None, truth: Asset | None, protocol: Protocol) -> Pair | None:
    if path is None or truth is None:
        return None
    if not protocol.scaling and saved_files.is_relative(path):
        raise InputError(f"{path}: comes from a model trained on depth of unknown scale; add --median-scaling")
    prediction, depth = saved_files.read(path, scale), truth.load()
    with about(path):
        return _saved_pair(prediction, depth, protocol)


def of_files(
    predictions: files.PathLike,
    truth: files.PathLike | tuple[Dataset, Split, str],
    protocol: Protocol,
    scale: float | None,
) -> Evaluation:
    """The evaluation of saved predictions, paired by name with a directory of truth or a dataset's frames."""
    if scale is not None and not 0 < scale < np.inf:
        raise InputError(f"the depth scale is {scale}; it should be above zero")
    saved = saved_files.depth_files(predictions, prefer_npy=True)
    known: dict[str, tuple[Asset | None, str, bool]]
    if isinstance(truth, tuple):
        dataset, split, truth_type = truth
        known = {frame.name: (frame.truths.get(truth_type), frame.scene, frame.metric) for frame in split.frames}
        stems = collections.Counter(frame.name.rpartition("/")[2] for frame in split.frames)  # without any SPLIT/
        if twice := [stem for stem, count in stems.items() if count > 1]:
            raise InputError(f"{dataset.source}: several splits have {abridge(twice)}; score one split at a time")
        data, kind, missing = dataset.name, dataset.truth_types[truth_type], split.missing
    else:
        paths = saved_files.depth_files(truth)
        known = {stem: (saved_files.truth(p, scale), "", not saved_files.is_relative(p)) for stem, p in paths.items()}
        data, kind, missing = str(truth), "the files as supplied", 0
    if strays := [str(path) for stem, path in saved.items() if stem not in known]:
        where = f"this split of {data}" if isinstance(truth, tuple) else data
        raise InputError(f"{abridge(strays)}: no truth in {where} has this name; it has {abridge(list(known), 2)}")
    if lacking := [str(asset.origin) for stem, (asset, _, _) in known.items() if asset and stem not in saved]:
        raise InputError(f"{abridge(lacking)}: no prediction in {predictions} has this name")
    saved_files.warn_of_several_models(saved.values())
    cases = [
        Case(stem, scene, functools.partial(_file_pair, saved.get(stem), scale, asset, protocol), metric)
        for stem, (asset, scene, metric) in known.items()
    ]
    conditions = {"truth": kind, **protocol.statement(metric=all(case.metric for case in cases))}
    if protocol.flip:
        conditions["flip"] = "none here; the protocol's blend is up to whoever saved the predictions"
    return Evaluation(cases, protocol, data, conditions, missing)
