"""Which frames each step sees, and their arrays at the training size.

The order is a function of the seed and the step alone. So a run resumes without reading what it has seen, each host
can read just its own rows, and both pipelines give the same batches.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from depthjax.data.examples import Example, load_example
from depthjax.data.frames import Frame
from depthjax.errors import InputError
from depthjax.framing import Framing
from depthjax.ops import Camera
from depthjax.resizing import resize_truth
from depthjax.threads import ordered_map
from depthjax.views import IDENTITY, View

MEMORY_LIMIT_BYTES = 8 * 2**30


class Batch(NamedTuple):
    """Training data. Every leaf has a leading batch axis, except where a function speaks of one row."""

    image: Any  # uint8 [B, H, W, 3]; floats in [0, 1] after augmentation
    depth: Any  # float32 [B, H, W]
    camera: Camera
    metric: Any  # bool [B]
    view: View | None


def to_row(example: Example, framing: Framing, max_depth: float = 0, *, with_view: bool) -> Batch:
    """One row of a batch. All rows have the same shapes and types, whatever the example lacks.

    Truth beyond `max_depth` is dropped, unless that is 0 or the truth's scale is unknown.
    """
    place = framing.for_training(example.image.shape[:2], example.camera)
    image = place.image(example.image)
    truth = np.zeros(place.size, np.float32) if example.depth is None else resize_truth(example.depth, place.size)
    truth = truth * (truth <= max_depth) if max_depth and example.metric else truth
    view = None
    if with_view:
        found = example.view
        view = View(
            place.image(found.image) if found else image,
            jax.tree.map(lambda x: np.asarray(x, np.float32), found.pose if found else IDENTITY),
            present=np.bool_(found is not None),
            posed=np.bool_(found is None or found.posed),
        )
    camera = Camera(*np.asarray(place.camera(example.camera), np.float32))
    return Batch(image, place.on_canvas(truth, repeat_edge=False), camera, np.bool_(example.metric), view)


def stack(rows: Sequence[Batch]) -> Batch:
    """Rows to a batch."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *rows)


@dataclasses.dataclass(frozen=True)
class TrainingSet:
    """The frames of one or more datasets, end to end, and how to decode them."""

    frames: Sequence[tuple[Frame, str]]  # with the truth type to train on
    framing: Framing
    second_view: str | None
    max_depth: float = 0

    def row(self, index: int) -> Batch:
        """Decodes one frame."""
        example = load_example(*self.frames[index], self.second_view)
        return to_row(example, self.framing, self.max_depth, with_view=self.second_view is not None)


class Sampler:
    """An endless shuffled order over datasets of the given sizes.

    An epoch draws from each dataset in proportion to its weight, by default its size. No frame of a dataset
    returns before all of its others have been drawn.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float] | None, batch_size: int, seed: int) -> None:
        self._sizes, self._batch_size, self._seed = sizes, batch_size, seed
        shares = np.asarray(weights or sizes, float)
        # Small sets get a longer epoch, in which rounding cannot distort the weights.
        length = max(sum(sizes), 1000) if weights else sum(sizes)
        self._draws = np.maximum(np.round(shares / shares.sum() * length).astype(int), 1)
        self._epoch = functools.lru_cache(4)(self._build_epoch)

    def _build_epoch(self, epoch: int) -> np.ndarray:
        queues = []
        for dataset, (size, draws) in enumerate(zip(self._sizes, self._draws, strict=True)):
            first, offset = divmod(epoch * draws, size)
            laps = range(first, first + (offset + draws - 1) // size + 1)
            order = np.concatenate([np.random.default_rng([self._seed, 0, dataset, n]).permutation(size) for n in laps])
            queues.append(sum(self._sizes[:dataset]) + order[offset : offset + draws])
        turns = np.random.default_rng([self._seed, 1, epoch]).permutation(np.repeat(range(len(queues)), self._draws))
        indices = np.empty(len(turns), np.int64)
        for dataset, queue in enumerate(queues):
            indices[turns == dataset] = queue
        return indices

    def indices(self, step: int) -> list[int]:
        """The frames of the global batch at `step`, counted from 0."""
        positions = range(step * self._batch_size, (step + 1) * self._batch_size)
        return [int(self._epoch(epoch)[i]) for epoch, i in (divmod(n, self._draws.sum()) for n in positions)]


def memory_batches(
    data: TrainingSet, indices: Callable[[int], Sequence[int]], start: int
) -> Generator[Batch, None, None]:
    """Batches from step `start` on. Every frame is decoded once, before the first."""
    count = len(data.frames)
    needed = count * sum(leaf.nbytes for leaf in jax.tree.leaves(data.row(0)))
    if needed > MEMORY_LIMIT_BYTES:
        raise InputError(
            f"{count} frames take {needed / 2**30:.0f} GiB, and the memory pipeline holds at most "
            f"{MEMORY_LIMIT_BYTES // 2**30}; use --config.pipeline=tfds"
        )
    rows = list(tqdm(ordered_map(data.row, range(count)), "loading", count, leave=False, disable=None))
    yield from ordered_map(lambda step: stack([rows[index] for index in indices(step)]), itertools.count(start), 1)
