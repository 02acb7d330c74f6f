"""Stereo examples per second on one core: plain Pillow, and the tf.data pipeline without and with its stored rows."""

import itertools
import os
import time
from typing import Any

import numpy as np
from PIL import Image

from depthjax import images
from depthjax.data.batches import TrainingSet
from depthjax.data.row_cache import stored_rows
from depthjax.data.tf_pipeline import tf_batches
from depthjax.framing import Framing
from experiments.benchmark import inputs
from experiments.benchmark.cases import Case, Limits
from experiments.benchmark.timing import Figures, Ready, process_peak_mib, timed

_BATCHES = 8  # per timed call; twice what the pipeline prefetches
_DISTINCT = 48  # rows, so that they do not all stay in the processor's cache


def _pillow(paths: list[Any], size: tuple[int, int]) -> list[np.ndarray]:
    """The least that a loader does for a pair. It leaves out the depth map, which the pipeline delivers too."""
    return [np.asarray(Image.open(path).resize(size[::-1], Image.Resampling.BILINEAR)) for path in paths]


def _busy() -> bool:
    """Whether this process's other threads are at work."""
    before = time.process_time()
    time.sleep(0.1)
    return time.process_time() - before > 0.05


def prepare(case: Case, limits: Limits, source: str | None) -> Ready:
    """Milliseconds per batch, with every thread of this process on one core."""
    core = {min(os.sched_getaffinity(0))}
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), core)
    dataset = inputs.stereo_dataset(source)
    truth = dataset.truth_type(None)
    frames = [frame for frame in dataset.split("train").frames if truth in frame.truths and "right" in frame.views]
    if not frames[0].image.is_image_file:
        dataset = inputs.stereo_dataset(
            f"folder:{inputs.folder(limits.scratch, source, frames[0].image.load().shape[:2])}"
        )
        frames = list(dataset.split("train").frames)
    frames = list(itertools.islice(itertools.cycle(frames), _DISTINCT))

    def indices(step: int) -> list[int]:
        return [(step * case.batch + row) % len(frames) for row in range(case.batch)]

    if case.subject == "pillow":
        pairs = [[frame.image.origin, frame.views["right"].image.origin] for frame in frames]
        batches: Any = ([_pillow(pairs[i], case.size) for i in indices(step)] for step in itertools.count())
    else:
        height, width = images.read_image(frames[0].image.origin).shape[:2]
        camera = frames[0].camera.resized(case.size[1] / width, case.size[0] / height)
        data = TrainingSet([(frame, truth) for frame in frames], Framing(*case.size, camera.fy / camera.fx), "right")
        row = stored_rows(data, [dataset], draws=2 * len(frames)) if case.subject == "stored" else data.row
        batches = tf_batches(row, indices, 0)

    def turn() -> Figures:
        timing = timed(lambda: [None for _ in itertools.islice(batches, _BATCHES)], limits.seconds, limits.calls)
        while _busy():  # The prefetching must end before another case has the core.
            pass
        per_batch = {name: np.divide(ms, _BATCHES).tolist() for name, ms in timing.items()}
        return per_batch | {"peak_mib": process_peak_mib()}

    return Ready({}, turn)
